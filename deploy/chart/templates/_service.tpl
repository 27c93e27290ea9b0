{{/* The service's container and what it needs of its pod, the same in both modes. */}}

{{- define "kvstore.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "kvstore.serviceEnv" -}}
- {name: KVSTORE_CONFIG, value: /etc/kvstore/config/kvstore.yaml}
{{- /* The default is the pod's name, which an upgrade changes. A node may have several releases. */}}
{{- if eq .Values.mode "daemonset" }}
- name: NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
- {name: KVSTORE_NODE_NAME, value: "$(NODE_NAME)/{{ .Release.Namespace }}/{{ include "kvstore.name" . }}"}
{{- end }}
{{- end }}

{{- define "kvstore.container" -}}
{{- $v := .Values -}}
{{- $arena := include "kvstore.mebibytes" $v.hostMemory | int64 -}}
{{- /* The index and the kernel's tables grow with the arena. */ -}}
{{- $headroom := $v.memoryHeadroom | default (printf "%dMi" (add 512 (div $arena 64))) -}}
{{- $diskIndex := include "kvstore.disk.indexMebibytes" . -}}
{{- $memory := printf "%dMi" (add $arena (include "kvstore.mebibytes" $headroom) $diskIndex) -}}
{{- /* So that the scheduler finds a node with room for the emptyDirs: a sidecar's disk, and a trace. */ -}}
{{- $disk := eq $v.mode "sidecar" | ternary (include "kvstore.disk.mebibytes" .) 0 -}}
{{- $storage := add $disk (include "kvstore.trace.mebibytes" .) -}}
name: kvstore
{{ include "kvstore.image" . }}
args: [serve]
{{ include "kvstore.env" (list (include "kvstore.serviceEnv" .) $v) }}
ports:
  - {name: kv-metrics, containerPort: {{ int $v.metricsPort }}}
  {{- if $v.grpc.enabled }}
  - name: kv-grpc
    containerPort: {{ int $v.grpc.port }}
    {{- with $v.grpc.hostPort }}
    hostPort: {{ int . }}
    {{- end }}
  {{- end }}
resources:
  requests: {cpu: {{ quote $v.cpu }}, memory: {{ $memory }}{{ with $storage }}, ephemeral-storage: {{ . }}Mi{{ end }}}
  limits: {memory: {{ $memory }}}
# The whole arena is touched first: a minute, and 4 s for each GiB.
startupProbe:
  httpGet: {path: /healthz, port: kv-metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ add 30 (div $arena 512) }}
livenessProbe:
  httpGet: {path: /healthz, port: kv-metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
{{- /* An unready sidecar would stop traffic to its engine, which can serve without it. */}}
{{- if eq $v.mode "daemonset" }}
readinessProbe:
  httpGet: {path: /healthz, port: kv-metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 2
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  readOnlyRootFilesystem: true
  {{- include "kvstore.identity" . | nindent 2 }}
  {{- include "kvstore.confined" . | nindent 2 }}
# No subPath for settings or Secrets: the kubelet would not renew such a file.
volumeMounts:
  - {name: kvstore-socket, mountPath: /run/kvstore}
  - {name: kvstore-config, mountPath: /etc/kvstore/config, readOnly: true}
  {{- range $folder, $_ := include "kvstore.secrets" . | fromYaml }}
  - {name: kvstore-{{ $folder }}, mountPath: /etc/kvstore/{{ $folder }}, readOnly: true}
  {{- end }}
  {{- with include "kvstore.disk.mounts" . }}{{ trim . | nindent 2 }}{{ end }}
  {{- with include "kvstore.trace.file" . }}
  - {name: kvstore-trace, mountPath: {{ dir . }}}
  {{- end }}
  {{- include "kvstore.items" $v.extraVolumeMounts | indent 2 }}
{{- end }}

{{- define "kvstore.socketVolume" -}}
- name: kvstore-socket
  {{- if eq .Values.mode "sidecar" }}
  emptyDir: {}
  {{- else }}
  hostPath:
    path: {{ quote .Values.daemonset.hostPath }}
    type: {{ .Values.daemonset.prepareHostPath | ternary "DirectoryOrCreate" "Directory" }}
  {{- end }}
{{- end }}

{{- define "kvstore.volumes" -}}
{{ include "kvstore.socketVolume" . }}
- name: kvstore-config
  configMap: {name: {{ include "kvstore.name" . }}}
{{- range $folder, $secret := include "kvstore.secrets" . | fromYaml }}
- name: kvstore-{{ $folder }}
  secret:
    secretName: {{ quote $secret.name }}
    items:
      {{- range get $secret "keys" }}
      - {key: {{ quote . }}, path: {{ quote . }}}
      {{- end }}
{{- end }}
{{- include "kvstore.disk.volumes" . }}
{{- if include "kvstore.trace.file" . }}
- name: kvstore-trace
  emptyDir: {}
{{- end }}
{{- include "kvstore.items" .Values.extraVolumes }}
{{- end }}

{{/* Settings are read once, so a change must replace the pod. */}}
{{- define "kvstore.configChecksum" -}}
checksum/kvstore-config: {{ include "kvstore.config" . | sha256sum | quote }}
{{- end }}
