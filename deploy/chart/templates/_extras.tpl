{{/* What users add to the chart's pods. `helm upgrade --reuse-values` may leave out any of it. */}}

{{/*
Takes the chart's variables or volumes, as YAML, and the user's, as a list. One of the user's takes
the place of the chart's of the same name, since the API server refuses a name that comes twice.
*/}}
{{- define "kvstore.overlaid" -}}
{{- $theirs := last . | default list -}}
{{- $taken := list -}}
{{- range $theirs }}{{ $taken = append $taken .name }}{{ end -}}
{{- $ours := list -}}
{{- range first . | fromYamlArray }}{{ if not (has .name $taken) }}{{ $ours = append $ours . }}{{ end }}{{ end -}}
{{- concat $ours $theirs | toYaml -}}
{{- end }}

{{/* A container's variables. Takes the chart's, as YAML, and the values with `env` and `envFrom`. */}}
{{- define "kvstore.env" -}}
{{- $values := last . -}}
env:
  {{- include "kvstore.overlaid" (list (first .) $values.env) | nindent 2 }}
{{- with $values.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
{{- end }}

{{/* More items for the list that it follows. */}}
{{- define "kvstore.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Empty for the namespace's default account. */}}
{{- define "kvstore.serviceAccount" -}}
{{- with .Values.serviceAccount }}{{ .name | default (and .create (include "kvstore.name" $)) | default "" }}{{ end -}}
{{- end }}
