{{/*
An example engine's workload and Service. Takes a dict:
  root      the chart's context
  name      the engine's key in the values, which also names its container and objects
  own       what only this engine's container has: command, args, and optionally env and ports
  stateful  whether each pod needs a DNS name of its own
*/}}
{{- define "kvstore.example" -}}
{{- $ := .root -}}
{{- $name := .name -}}
{{- $engine := get $.Values $name -}}
apiVersion: apps/v1
kind: {{ .stateful | ternary "StatefulSet" "Deployment" }}
metadata:
  {{- include "kvstore.metadata" (list $ (print "-" $name)) | nindent 2 }}
spec:
  replicas: {{ int $engine.replicas }}
  {{- if .stateful }}
  serviceName: {{ include "kvstore.name" $ }}-engines
  podManagementPolicy: Parallel
  {{- else }}
  # A surge would need a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      kvstore-{{ $name }}: {{ include "kvstore.name" $ }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ $name }}
        kvstore-{{ $name }}: {{ include "kvstore.name" $ }}
        {{- include "kvstore.engine.labels" $ | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: {{ $name }}
        {{- include "kvstore.engine.annotations" $ | nindent 8 }}
    spec:
      {{- include "kvstore.podDefaults" (list $ $engine) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 60 }}
      nodeSelector: {{ toJson $engine.nodeSelector }}
      tolerations: {{ toJson $engine.tolerations }}
      securityContext:
        runAsNonRoot: true
        {{- include "kvstore.engine.securityContext" $ | nindent 8 }}
      {{- with print (include "kvstore.engine.initContainers" $) (include "kvstore.items" $engine.extraInitContainers) }}
      initContainers:
        {{- trim . | nindent 8 }}
      {{- end }}
      containers:
        - name: {{ $name }}
          image: {{ quote $engine.image }}
          command: {{ toJson .own.command }}
          args:
            {{- range concat .own.args ($engine.args | default list) }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          {{- include "kvstore.env" (list (include "kvstore.example.env" .) $engine) | nindent 10 }}
          workingDir: /home/{{ $name }}
          ports:
            - {name: http, containerPort: 8000}
            {{- with .own.ports }}{{ toYaml . | nindent 12 }}{{ end }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources: {{ include "kvstore.example.resources" $engine }}
          securityContext:
            {{- if $.Values.runAsUser }}
            # The user that vLLM's image is prepared for. SGLang's names none.
            runAsUser: 2000
            runAsGroup: 0
            {{- end }}
            {{- include "kvstore.confined" $ | nindent 12 }}
          volumeMounts:
            {{- include "kvstore.engine.volumeMounts" $ | nindent 12 }}
            - {name: home, mountPath: /home/{{ $name }}}
            # For the engine's own workers. The arena does not use it.
            - {name: shm, mountPath: /dev/shm}
            {{- include "kvstore.items" $engine.extraVolumeMounts | indent 12 }}
        {{- include "kvstore.items" $engine.extraContainers | indent 8 }}
      volumes:
        {{- include "kvstore.overlaid" (list (include "kvstore.example.volumes" $) $engine.extraVolumes) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvstore.metadata" (list $ (print "-" $name)) | nindent 2 }}
spec:
  selector:
    kvstore-{{ $name }}: {{ include "kvstore.name" $ }}
  ports:
    - {name: http, port: 8000}
{{- end }}

{{/* kvstore's settings in an example engine. Routers know the engine by its pod's name. */}}
{{- define "kvstore.example.settings" -}}
{"service": "{{ include "kvstore.socket" . }}", "name": "$(POD_NAME)"}
{{- end }}

{{- define "kvstore.example.env" -}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- {name: HOME, value: /home/{{ .name }}}
- {name: USER, value: {{ .name }}}
{{- include "kvstore.items" .own.env }}
{{- end }}

{{- define "kvstore.example.volumes" -}}
{{ include "kvstore.engine.volumes" . }}
- {name: home, emptyDir: {}}
- {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
{{- end }}

{{/*
The memory request is not in values.yaml, where Helm would merge it with a user's limit: a lower limit
would be invalid, and a higher one would no longer be the request as well.
*/}}
{{- define "kvstore.example.resources" -}}
{{- $resources := .resources | default dict | deepCopy -}}
{{- if and (kindIs "invalid" ($resources.requests).memory) (not ($resources.limits).memory) -}}
{{- $_ := set $resources "requests" (set ($resources.requests | default dict) "memory" "8Gi") -}}
{{- end -}}
{{- toJson $resources -}}
{{- end }}
