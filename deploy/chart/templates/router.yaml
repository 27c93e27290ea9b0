{{- if .Values.router.enabled }}
{{- $name := include "kvstore.name" . }}
{{- $router := .Values.router }}
{{- $hosts := list }}
{{- range until (int .Values.vllm.replicas) }}
{{- $hosts = append $hosts (printf "%s-vllm-%d.%s-engines.%s.svc" $name . $name $.Release.Namespace) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvstore.metadata" (list . "-router") | nindent 2 }}
spec:
  # Each would count only its own requests as an engine's load.
  replicas: 1
  selector:
    matchLabels:
      kvstore-router: {{ $name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm-router
        kvstore-router: {{ $name }}
    spec:
      {{- include "kvstore.podDefaults" (list . $router) | nindent 6 }}
      {{- with $router.extraInitContainers }}
      initContainers: {{ toJson . }}
      {{- end }}
      containers:
        - name: router
          image: {{ quote .Values.router.image }}
          args:
            - --host={{ .Values.bindAddress }}
            - --port=30000
            - --policy=kv_aware
            - --kv-event-model={{ .Values.vllm.model }}
            - --kv-event-block-size={{ int .Values.router.blockSize }}
            - --worker-startup-timeout-secs=1800
            - --worker-startup-check-interval=5
            - --health-check-interval-secs=5
            {{- range $hosts }}
            - --kv-event-source=http://{{ . }}:8000=tcp://{{ . }}:5557
            - --kv-event-replay-source=http://{{ . }}:8000=tcp://{{ . }}:5558
            {{- end }}
            - --worker-urls
            {{- range $hosts }}
            - http://{{ . }}:8000
            {{- end }}
            {{- range .Values.router.args }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          {{- if or $router.env $router.envFrom }}{{ include "kvstore.env" (list "" $router) | nindent 10 }}{{ end }}
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          resources: {{ toJson .Values.router.resources }}
          securityContext:
            {{- include "kvstore.identity" . | nindent 12 }}
            {{- include "kvstore.confined" . | nindent 12 }}
          {{- with $router.extraVolumeMounts }}
          volumeMounts: {{ toJson . }}
          {{- end }}
        {{- include "kvstore.items" $router.extraContainers | indent 8 }}
      {{- with $router.extraVolumes }}
      volumes: {{ toJson . }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvstore.metadata" (list . "-router") | nindent 2 }}
spec:
  selector:
    kvstore-router: {{ $name }}
  ports:
    - {name: http, port: 30000}
---
# Gives each engine the name by which the router knows it.
apiVersion: v1
kind: Service
metadata:
  {{- include "kvstore.metadata" (list . "-engines") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    kvstore-vllm: {{ $name }}
  ports:
    - {name: http, port: 8000}
{{- if .Values.networkPolicy.enabled }}
---
# KV events hold the tokens of every prompt, so only the router may read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvstore.metadata" (list . "-engines") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      kvstore-vllm: {{ $name }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              kvstore-router: {{ $name }}
      ports: [{port: 8000}, {port: 5557}, {port: 5558}]
    {{- if eq .Values.mode "daemonset" }}
    # The API stays as open as it is without a router.
    - ports: [{port: 8000}]
    {{- end }}
{{- end }}
{{- end }}
