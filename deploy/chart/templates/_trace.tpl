{{/* Recording requests for `kvstore plan`. */}}

{{/* Empty unless the trace goes to the chart's own emptyDir. */}}
{{- define "kvstore.trace.file" -}}
{{- if (.Values.trace).enabled }}/var/lib/kvstore-trace/trace.jsonl{{ end -}}
{{- end }}

{{/* What that emptyDir may come to hold. */}}
{{- define "kvstore.trace.mebibytes" -}}
{{- if (.Values.trace).enabled -}}
{{- $size := include "kvstore.setting.text" (.Values.config).max_trace_size | default "1Gi" -}}
{{- divf (include "kvstore.setting.number" (list "size" $size)) 1048576 | ceil | int64 -}}
{{- end -}}
{{- end }}

{{/* The container's root is read-only, so config.trace_file needs a volume of the user's. */}}
{{- define "kvstore.trace.check" -}}
{{- $given := (.Values.config).trace_file -}}
{{- if and (.Values.trace).enabled (not (kindIs "invalid" $given)) -}}
{{- fail "set trace.enabled or config.trace_file, not both" -}}
{{- end -}}
{{- with $file := include "kvstore.setting.text" $given -}}
{{- $writable := false -}}
{{- range $.Values.extraVolumeMounts -}}
{{- if and (not .readOnly) (hasPrefix (print (clean .mountPath) "/") (clean $file)) }}{{ $writable = true }}{{ end -}}
{{- end -}}
{{- if not $writable -}}
{{- fail "config.trace_file must be within a writable mount of extraVolumeMounts: or leave it out, and set trace.enabled" -}}
{{- end -}}
{{- end -}}
{{- end }}
