{{- if .Values.vllm.enabled }}
{{- $vllm := .Values.vllm }}
{{- $routed := .Values.router.enabled }}
apiVersion: apps/v1
# vllm-router takes KV events only from engines that it is given by name.
kind: {{ $routed | ternary "StatefulSet" "Deployment" }}
metadata:
  {{- include "kvstore.metadata" (list . "-vllm") | nindent 2 }}
spec:
  replicas: {{ int $vllm.replicas }}
  {{- if $routed }}
  serviceName: {{ include "kvstore.name" . }}-engines
  podManagementPolicy: Parallel
  {{- else }}
  # A surge would need a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels:
      kvstore-vllm: {{ include "kvstore.name" . }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm
        kvstore-vllm: {{ include "kvstore.name" . }}
        {{- include "kvstore.engine.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: vllm
        {{- include "kvstore.engine.annotations" . | nindent 8 }}
    spec:
      {{- include "kvstore.podDefaults" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 60 }}
      nodeSelector: {{ toJson $vllm.nodeSelector }}
      tolerations: {{ toJson $vllm.tolerations }}
      securityContext:
        runAsNonRoot: true
        {{- include "kvstore.engine.securityContext" . | nindent 8 }}
      {{- with include "kvstore.engine.initContainers" . }}
      initContainers:
        {{- . | nindent 8 }}
      {{- end }}
      containers:
        - name: vllm
          image: {{ quote $vllm.image }}
          command: [vllm, serve]
          args:
            - {{ quote $vllm.model }}
            - --port=8000
            - --kv-transfer-config
            # Routers know the engine by its pod's name.
            - >-
              {"kv_connector": "KVStoreConnector",
              "kv_connector_module_path": "kvstore.integrations.vllm",
              "kv_role": "kv_both",
              "kv_connector_extra_config": {"service": "{{ include "kvstore.socket" . }}", "name": "$(POD_NAME)"}}
            {{- if $routed }}
            - --block-size={{ int .Values.router.blockSize }}
            - --enable-scale-out
            - --kv-events-config
            - '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}'
            {{- end }}
            {{- range $vllm.args }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            {{- with $vllm.env }}{{ toYaml . | nindent 12 }}{{ end }}
          workingDir: /home/vllm
          ports:
            - {name: http, containerPort: 8000}
            {{- if $routed }}
            - {name: kv-events, containerPort: 5557}
            - {name: kv-replay, containerPort: 5558}
            {{- end }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources: {{ toJson $vllm.resources }}
          securityContext:
            {{- if .Values.runAsUser }}
            # The user that vLLM's image is prepared for.
            runAsUser: 2000
            runAsGroup: 0
            {{- end }}
            {{- include "kvstore.confined" . | nindent 12 }}
          volumeMounts:
            {{- include "kvstore.engine.volumeMounts" . | nindent 12 }}
            - {name: home, mountPath: /home/vllm}
            # For vLLM's own workers. The arena does not use it.
            - {name: shm, mountPath: /dev/shm}
      volumes:
        {{- include "kvstore.engine.volumes" . | nindent 8 }}
        - {name: home, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvstore.metadata" (list . "-vllm") | nindent 2 }}
spec:
  selector:
    kvstore-vllm: {{ include "kvstore.name" . }}
  ports:
    - {name: http, port: 8000}
{{- end }}
