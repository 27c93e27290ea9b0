{{/* The disk tier. `helm upgrade --reuse-values` may leave out `disk`, or any of its keys. */}}

{{/* Empty if there is no disk tier. */}}
{{- define "kvstore.disk.mebibytes" -}}
{{- with (.Values.disk).size }}{{ include "kvstore.mebibytes" . }}{{ end -}}
{{- end }}

{{/* 150 bytes for each block of 256 KiB. */}}
{{- define "kvstore.disk.indexMebibytes" -}}
{{- divf (mul (include "kvstore.disk.mebibytes" .) 150) 262144 | ceil | int64 -}}
{{- end }}

{{/*
A release gets a folder of its own on each drive, and sees nothing else there. The folder has the
same path in the container, so that the service's messages name what is on the node.
*/}}
{{- define "kvstore.disk.mounts" -}}
{{- $folder := printf "kvstore.%s.%s" .Release.Namespace (include "kvstore.name" .) -}}
{{- range $at, $path := (.Values.disk).hostPaths }}
- {name: kvstore-disk-{{ $at }}, mountPath: {{ printf "%s/%s" $path $folder | clean | quote }}, subPath: {{ $folder }}}
{{- else }}
{{- if (.Values.disk).size }}
- {name: kvstore-disk, mountPath: /var/lib/kvstore}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvstore.disk.volumes" -}}
{{- range $at, $path := (.Values.disk).hostPaths }}
{{- /* Not DirectoryOrCreate: a node that lacks the drive would fill its system disk. */}}
- name: kvstore-disk-{{ $at }}
  hostPath: {path: {{ clean $path | quote }}, type: Directory}
{{- else }}
{{- if (.Values.disk).size }}
{{- /* No sizeLimit: the service keeps to its size, and a limit could only evict the engine. */}}
- name: kvstore-disk
  emptyDir: {}
{{- end }}
{{- end }}
{{- end }}
