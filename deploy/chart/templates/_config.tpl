{{/* The service's settings file. */}}
{{- define "kvstore.config" -}}
{{- $v := .Values -}}
listen:
  - {{ include "kvstore.socket" . }}
  {{- if $v.grpc.enabled }}
  - {{ printf "%s:%d" $v.bindAddress (int $v.grpc.port) | quote }}
  {{- end }}
{{- /* A sidecar's socket is in a volume of its pod, so the mount decides who may open it. */}}
socket_mode: {{ eq $v.mode "sidecar" | ternary "666" "660" | quote }}
metrics_listen: {{ printf "%s:%d" $v.bindAddress (int $v.metricsPort) | quote }}
host_memory: {{ include "kvstore.mebibytes" $v.hostMemory }}Mi
{{- with include "kvstore.disk.mebibytes" . }}
{{- /* The service makes a folder within each mount, which is then private to its user. */}}
disk_path:
  {{- range include "kvstore.disk.mounts" $ | fromYamlArray }}
  - {{ print .mountPath "/blocks" | quote }}
  {{- end }}
disk_size: {{ . }}Mi
{{- end }}
{{- with ($v.disk).writeBudget }}
disk_write_budget: {{ include "kvstore.mebibytes" . }}Mi
{{- end }}
drain_timeout: {{ int $v.drainSeconds }}
allow_unauthenticated: {{ $v.auth.allowUnauthenticated }}
{{- if $v.auth.secret }}
{{- range $v.auth.rights }}
{{ . }}_token_file: /etc/kvstore/tokens/{{ . }}
{{- end }}
{{- end }}
{{- if $v.tls.secret }}
tls_cert_file: /etc/kvstore/tls/tls.crt
tls_key_file: /etc/kvstore/tls/tls.key
{{- end }}
{{- if $v.tls.mutual }}
tls_client_ca_file: /etc/kvstore/tls/ca.crt
{{- end }}
{{- with include "kvstore.redisUrl" . }}
redis_url: {{ quote . }}
{{- end }}
{{- if $v.redis.password.secret }}
redis_password_file: /etc/kvstore/redis/{{ $v.redis.password.key }}
{{- end }}
{{- if $v.redis.sentinelPassword.secret }}
redis_sentinel_password_file: /etc/kvstore/sentinel/{{ $v.redis.sentinelPassword.key }}
{{- end }}
{{- with include "kvstore.trace.file" . }}
trace_file: {{ . }}
{{- end }}
{{- range $name, $value := $v.config }}
{{- if kindIs "map" $value }}
{{- /* Null removes an entry. */}}
{{- $value = deepCopy $value }}
{{- range $key, $each := $value }}{{ if kindIs "invalid" $each }}{{ $_ := unset $value $key }}{{ end }}{{ end }}
{{- end }}
{{- if not (kindIs "invalid" $value) }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvstore.redisUrl" -}}
{{- $redis := .Values.redis -}}
{{- if .Values.valkey.enabled -}}
redis://{{ include "kvstore.name" . }}-valkey.{{ .Release.Namespace }}.svc:6379
{{- else -}}
{{ $redis.url }}
{{- if $redis.tls.secret -}}
{{ contains "?" $redis.url | ternary "&" "?" }}ssl_ca_certs=/etc/kvstore/redis-tls/ca.crt
{{- end -}}
{{- if $redis.tls.mutual -}}
&ssl_certfile=/etc/kvstore/redis-tls/tls.crt&ssl_keyfile=/etc/kvstore/redis-tls/tls.key
{{- end -}}
{{- end -}}
{{- end }}

{{/* The Secrets in use, by their folder under /etc/kvstore, each with the keys that are read. */}}
{{- define "kvstore.secrets" -}}
{{- $v := .Values -}}
{{- with $v.auth.secret }}
tokens: {name: {{ quote . }}, keys: {{ toJson $v.auth.rights }}}
{{- end }}
{{- with $v.tls.secret }}
tls: {name: {{ quote . }}, keys: [tls.crt, tls.key{{ if $v.tls.mutual }}, ca.crt{{ end }}]}
{{- end }}
{{- with $v.redis.password.secret }}
redis: {name: {{ quote . }}, keys: [{{ quote $v.redis.password.key }}]}
{{- end }}
{{- with $v.redis.sentinelPassword.secret }}
sentinel: {name: {{ quote . }}, keys: [{{ quote $v.redis.sentinelPassword.key }}]}
{{- end }}
{{- with $v.redis.tls.secret }}
redis-tls: {name: {{ quote . }}, keys: [ca.crt{{ if $v.redis.tls.mutual }}, tls.crt, tls.key{{ end }}]}
{{- end }}
{{- end }}
