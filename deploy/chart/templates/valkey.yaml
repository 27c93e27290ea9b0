{{- if .Values.valkey.enabled }}
{{- $valkey := .Values.valkey }}
{{- $data := include "kvstore.mebibytes" $valkey.maxMemory | int64 }}
{{- /* maxmemory leaves out fragmentation. */}}
{{- $memory := printf "%dMi" (add $data (div $data 4) 256) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvstore.metadata" (list . "-valkey") | nindent 2 }}
spec:
  replicas: 1
  # Two at once would be two different caches behind one address.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      kvstore-valkey: {{ include "kvstore.name" . }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: valkey
        kvstore-valkey: {{ include "kvstore.name" . }}
        app.kubernetes.io/instance: {{ .Release.Name | quote }}
    spec:
      {{- include "kvstore.podDefaults" (list . $valkey) | nindent 6 }}
      {{- with $valkey.extraInitContainers }}
      initContainers: {{ toJson . }}
      {{- end }}
      nodeSelector: {{ toJson $valkey.nodeSelector }}
      tolerations: {{ toJson $valkey.tolerations }}
      containers:
        - name: valkey
          image: {{ quote $valkey.image }}
          command:
            - sh
            - -ec
            # Given as a digest, the password needs no quoting and shows in no process list.
            - |
              password=$(sed 's/^[[:space:]]*//; s/[[:space:]]*$//' /etc/valkey/password)
              test -n "$password" || { echo "the password is empty" >&2; exit 1; }
              digest=$(printf %s "$password" | sha256sum | cut -c -64)
              exec valkey-server --port 6379 --bind {{ eq .Values.bindAddress "[::]" | ternary "0.0.0.0 ::" "0.0.0.0" }} \
                --save '' --maxmemory {{ $data }}mb --maxmemory-policy allkeys-lru \
                --maxmemory-samples 64 \
                --user default on "#$digest" '~*' +@all
          {{- if or $valkey.env $valkey.envFrom }}{{ include "kvstore.env" (list "" $valkey) | nindent 10 }}{{ end }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: {{ quote $valkey.cpu }}, memory: {{ $memory }}}
            limits: {memory: {{ $memory }}}
          securityContext:
            readOnlyRootFilesystem: true
            {{- include "kvstore.identity" . | nindent 12 }}
            {{- include "kvstore.confined" . | nindent 12 }}
          volumeMounts:
            - {name: password, mountPath: /etc/valkey, readOnly: true}
            {{- include "kvstore.items" $valkey.extraVolumeMounts | indent 12 }}
        {{- include "kvstore.items" $valkey.extraContainers | indent 8 }}
      volumes:
        - name: password
          secret:
            secretName: {{ quote .Values.redis.password.secret }}
            items:
              - {key: {{ quote .Values.redis.password.key }}, path: password}
        {{- include "kvstore.items" $valkey.extraVolumes | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvstore.metadata" (list . "-valkey") | nindent 2 }}
spec:
  selector:
    kvstore-valkey: {{ include "kvstore.name" . }}
  ports:
    - {name: redis, port: 6379}
{{- end }}
