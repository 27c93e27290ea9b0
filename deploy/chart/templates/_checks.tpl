{{/* Combinations that the schema allows, but that would crash a pod or quietly do nothing. */}}
{{- define "kvstore.check" -}}
{{- $v := .Values -}}
{{- $sidecar := eq $v.mode "sidecar" -}}
{{- $url := $v.redis.url -}}
{{- $policy := $v.networkPolicy -}}
{{- $disk := $v.disk | default dict -}}
{{- $sglang := $v.sglang | default dict -}}
{{- $drives := list -}}
{{- range $disk.hostPaths }}{{ $drives = append $drives (clean .) }}{{ end -}}
{{- $faults := dict
  "image.repository is required: build deploy/Dockerfile and push it to your registry"
    (not $v.image.repository)
  "vllm.image is required: build deploy/Dockerfile.vllm and push it to your registry"
    (and $v.vllm.enabled (not $v.vllm.image))
  "sglang.image is required: build deploy/Dockerfile.sglang and push it to your registry"
    (and $sglang.enabled (not $sglang.image))
  "sglang lacks its defaults: upgrade with --reset-then-reuse-values in place of --reuse-values"
    (and $sglang.enabled (not (and $sglang.model $sglang.pageSize (hasKey $sglang "replicas") (hasKey $sglang "resources"))))
  "router.image is required: build deploy/Dockerfile.router and push it to your registry"
    (and $v.router.enabled (not $v.router.image))
  "router.enabled needs vllm.enabled, and one of vllm.replicas or more"
    (and $v.router.enabled (not (and $v.vllm.enabled $v.vllm.replicas)))
  "router.enabled needs a name of at most 47 characters, for its StatefulSet: set fullnameOverride"
    (and $v.router.enabled (gt (len (include "kvstore.name" .)) 47))
  "memoryHeadroom must be 256Mi or more"
    (and $v.memoryHeadroom (lt (include "kvstore.mebibytes" $v.memoryHeadroom | int64) 256))
  "a DaemonSet needs runAsGroup, which is the socket's group"
    (and (not $sidecar) (not $v.runAsGroup))
  "daemonset.extraContainers, extraInitContainers and serviceAccountName need mode: daemonset: a sidecar is in the engine's pod, so set them under vllm or sglang"
    (and $sidecar (or $v.daemonset.extraContainers $v.daemonset.extraInitContainers $v.daemonset.serviceAccountName))
  "serviceAccount.annotations needs serviceAccount.create"
    (and ($v.serviceAccount).annotations (not ($v.serviceAccount).create))
  "disk.hostPaths and disk.writeBudget need disk.size"
    (and (or $drives $disk.writeBudget) (not $disk.size))
  "in a DaemonSet, disk.size needs disk.hostPaths: list where the nodes' drives are mounted"
    (and $disk.size (not $sidecar) (not $drives))
  "disk.hostPaths needs mode: daemonset, since a node's sidecars cannot share a folder: with disk.size alone, each gets an emptyDir"
    (and $drives $sidecar)
  "disk.hostPaths names a folder twice"
    (ne (len $drives) (len (uniq $drives)))
  "grpc.enabled needs auth.secret, or auth.allowUnauthenticated"
    (and $v.grpc.enabled (not $v.auth.secret) (not $v.auth.allowUnauthenticated))
  "grpc.port and metricsPort must differ"
    (and $v.grpc.enabled (eq (int $v.grpc.port) (int $v.metricsPort)))
  "grpc.hostPort needs grpc.enabled and mode: daemonset"
    (and $v.grpc.hostPort (or $sidecar (not $v.grpc.enabled)))
  "tls.secret needs grpc.enabled"
    (and $v.tls.secret (not $v.grpc.enabled))
  "tls.mutual needs tls.secret"
    (and $v.tls.mutual (not $v.tls.secret))
  "redis.url must start with redis://, rediss://, redis+sentinel:// or rediss+sentinel://"
    (and $url (not (regexMatch `^rediss?(\+sentinel)?://` $url)))
  "redis.url goes into a ConfigMap: move its password to redis.password.secret"
    (regexMatch `://[^@]*:[^@]*@|password=` $url)
  "set redis.url or valkey.enabled, not both"
    (and $url $v.valkey.enabled)
  "valkey.enabled needs redis.password.secret"
    (and $v.valkey.enabled (not $v.redis.password.secret))
  "redis.password.secret needs redis.url or valkey.enabled"
    (and $v.redis.password.secret (not $url) (not $v.valkey.enabled))
  "redis.sentinelPassword.secret needs a Sentinel URL in redis.url"
    (and $v.redis.sentinelPassword.secret (not (contains "+sentinel://" $url)))
  "redis.tls.secret needs a redis.url that starts with rediss"
    (and $v.redis.tls.secret (not (hasPrefix "rediss" $url)))
  "redis.tls.mutual needs redis.tls.secret"
    (and $v.redis.tls.mutual (not $v.redis.tls.secret))
  "the NetworkPolicy would shut routers out: list them in networkPolicy.routers"
    (and $policy.enabled (or $sidecar $v.grpc.enabled) (not $policy.routers))
  "the NetworkPolicy would shut Prometheus out: list it in networkPolicy.scrapers"
    (and $policy.enabled $v.monitoring.podMonitor (not $policy.scrapers))
-}}
{{- range $message, $found := $faults }}{{ if $found }}{{ fail $message }}{{ end }}{{ end -}}
{{- include "kvstore.settings.check" . -}}
{{- include "kvstore.trace.check" . -}}
{{- end }}
