{{/* Short enough for a suffix, and starting with a letter, as a Service's name must. */}}
{{- define "kvstore.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) }}{{ $name = print "kvstore-" $name }}{{ end -}}
{{- if not (contains "kvstore" $name) }}{{ $name = print $name "-kvstore" }}{{ end -}}
{{- .Values.fullnameOverride | default $name | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{- define "kvstore.labels" -}}
app.kubernetes.io/part-of: kvstore
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the context and a suffix for the name. Ends within the labels, so more may follow. */}}
{{- define "kvstore.metadata" -}}
{{- $ := first . -}}
name: {{ include "kvstore.name" $ }}{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "kvstore.labels" $ | nindent 2 }}
{{- end }}

{{/* Marks the pods that run the service. A key of our own, since a sidecar's pod has its own name. */}}
{{- define "kvstore.selector" -}}
kvstore-service: {{ include "kvstore.name" . }}
{{- end }}

{{- define "kvstore.job" -}}
{{ .Values.monitoring.job | default (printf "%s/%s" .Release.Namespace (include "kvstore.name" .)) }}
{{- end }}

{{- define "kvstore.socket" -}}
unix:///run/kvstore/kvstore.sock
{{- end }}

{{/* A size such as 1.5Gi, in whole MiB. */}}
{{- define "kvstore.mebibytes" -}}
{{- $unit := get (dict "M" 1 "G" 1024 "T" 1048576) (regexFind "[MGT]" .) -}}
{{- mulf (regexFind "[0-9.]+" .) $unit | ceil | int64 -}}
{{- end }}

{{/* What every container here is denied. */}}
{{- define "kvstore.confined" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kvstore.identity" -}}
runAsNonRoot: true
{{- range $field := list "runAsUser" "runAsGroup" }}
{{- with get $.Values $field }}
{{ $field }}: {{ int64 . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the context and the pod's own values. */}}
{{- define "kvstore.podDefaults" -}}
{{- $ := first . -}}
automountServiceAccountToken: {{ ($.Values.serviceAccount).automountToken | default false }}
{{- with (last .).serviceAccountName | default (include "kvstore.serviceAccount" $) }}
serviceAccountName: {{ quote . }}
{{- end }}
enableServiceLinks: false
{{- with $.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}
