{{/*
What an engine's pod needs, in either mode. A parent chart includes these with `.Subcharts.kvstore`,
and _example.tpl shows where each goes.
*/}}

{{- define "kvstore.engine.labels" -}}
{{- if eq .Values.mode "sidecar" }}{{ include "kvstore.selector" . }}{{ end -}}
{{- end }}

{{- define "kvstore.engine.annotations" -}}
{{- if eq .Values.mode "sidecar" }}{{ include "kvstore.configChecksum" . }}{{ end -}}
{{- end }}

{{- define "kvstore.engine.securityContext" -}}
{{- if eq .Values.mode "daemonset" }}supplementalGroups: [{{ int64 .Values.runAsGroup }}]{{ end -}}
{{- end }}

{{/* As a restartable init container, it starts before the engine and stops after it. */}}
{{- define "kvstore.engine.initContainers" -}}
{{- if eq .Values.mode "sidecar" -}}
- restartPolicy: Always
  {{- include "kvstore.container" . | nindent 2 }}
{{- end -}}
{{- end }}

{{- define "kvstore.engine.volumes" -}}
{{ include (eq .Values.mode "sidecar" | ternary "kvstore.volumes" "kvstore.socketVolume") . }}
{{- end }}

{{/* Connecting needs no write to the folder, and without one an engine cannot replace the socket. */}}
{{- define "kvstore.engine.volumeMounts" -}}
- {name: kvstore-socket, mountPath: /run/kvstore, readOnly: true}
{{- end }}
