# docs/kubernetes.md explains how these fit together.

# daemonset: one service a node, which its engines reach through a host path.
# sidecar: one service in each engine pod, with no host path.
mode: daemonset
# Names every object. Defaults to the release's name, with "-kvstore" unless it has that already.
fullnameOverride: ""

image:
  # Required. No image is published: build deploy/Dockerfile and push it.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The arena, in Mi, Gi or Ti.
hostMemory: 16Gi
# Added to the arena to make the memory request and limit. Defaults to 512Mi and 1/64 of the arena.
# A disk tier's index gets 600Mi for each Ti besides.
memoryHeadroom: ""
# A request. There is no limit, since a throttled service makes engines miss.
cpu: 1
# How long queued writes get at shutdown. The pod's grace period follows it.
drainSeconds: 10
# Any other setting of the service, as docs/configuration.md names it. Each is checked on rendering.
config:
  log_format: json
trace:
  # Record requests for `kvstore plan` in an emptyDir, up to config.max_trace_size.
  enabled: false

# For the service's container, in either mode. These and the keys like them below are as in a pod's
# spec. A KVSTORE_* variable overrides `config`, and is not checked.
env: []
envFrom: []
extraVolumeMounts: []
extraVolumes: []

# For every pod that has no serviceAccountName of its own.
serviceAccount:
  create: false
  # With `create`, defaults to the objects' name. Without, to the namespace's default account.
  name: ""
  annotations: {}
  # For all the chart's pods. kvstore itself does not call the API server.
  automountToken: false

# Where a platform assigns ids itself, set both to null. That needs mode: sidecar.
runAsUser: 10001
# In a DaemonSet, engines need this group to open the socket.
runAsGroup: 10001

# For IPv6 or both families, "[::]".
bindAddress: 0.0.0.0
# Serves /metrics and /healthz, with no authentication.
metricsPort: 9410

daemonset:
  # The socket's folder on the node. Two releases on one node need one each.
  hostPath: /run/kvstore
  # Give the folder to runAsGroup in an init container, which runs as uid 0 with no capabilities.
  # If false, the folder must be there already, with that group and mode 2770.
  # The same goes for the release's folder in each of disk.hostPaths.
  prepareHostPath: true
  # A pod that does not fit its node counts against this, so at 1 it would stop an upgrade.
  maxUnavailable: 2
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  extraContainers: []
  extraInitContainers: []
  serviceAccountName: ""

# A tier on local disk, between the arena and Redis. It works without Redis too.
disk:
  # Each service's total, in Mi, Gi or Ti. If empty, there is no disk tier.
  size: ""
  # For a DaemonSet: where each drive is mounted on the nodes, such as [/mnt/nvme0, /mnt/nvme1].
  # They share the size equally, and the release writes only to kvstore.NAMESPACE.NAME in each.
  # A sidecar takes none: its tier is in an emptyDir.
  hostPaths: []
  # The most that each service writes in 24 hours. Defaults to 3 x size, or 1Ti if that is more.
  writeBudget: ""

# gRPC over TCP, for routers. Engines do not need it.
grpc:
  enabled: false
  port: 50051
  # Also serve on this port of the node's own address. 0 is off.
  hostPort: 0

auth:
  # A Secret with a key for each of `rights`, holding one token a line.
  secret: ""
  # Any of hint, data and admin.
  rights: [hint]
  allowUnauthenticated: false

tls:
  # A Secret with tls.crt and tls.key, for the gRPC port.
  secret: ""
  # Require client certificates from the CA in its ca.crt.
  mutual: false

redis:
  # Without a password. If empty, and valkey is not enabled, there is no remote tier.
  url: ""
  password: {secret: "", key: password}
  sentinelPassword: {secret: "", key: password}
  tls:
    # A Secret with ca.crt.
    secret: ""
    # Also present its tls.crt and tls.key.
    mutual: false

# One Valkey server, with no persistence, replica or TLS. It takes redis.password as its password.
valkey:
  enabled: false
  image: valkey/valkey:9.1-alpine
  maxMemory: 8Gi
  cpu: 1
  nodeSelector: {}
  tolerations: []
  env: []
  envFrom: []
  extraVolumeMounts: []
  extraVolumes: []
  extraContainers: []
  extraInitContainers: []
  serviceAccountName: ""

# Closes the service's pods, and Valkey, to all but these. Each list holds NetworkPolicy peers.
networkPolicy:
  enabled: false
  routers: []
  scrapers: []
  # A sidecar's pod is the engine's, so routers and scrapers are let in on these ports too.
  enginePorts: [8000]

monitoring:
  # These two need the Prometheus Operator's resource definitions.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboard: false
  # Put on all three, for your Prometheus's selectors.
  labels: {}
  # The `job` label that the PodMonitor sets and the alerts select. Defaults to NAMESPACE/NAME.
  job: ""
  # Names of the containers that should attach. An alert fires where one is ready and none has.
  engineContainers: [vllm, sglang]

# Two example engines, which work in either mode. Each serves on port 8000.
vllm:
  enabled: false
  # Required if enabled: build deploy/Dockerfile.vllm and push it.
  image: ""
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 1
  args: []
  env: []
  envFrom: []
  extraVolumeMounts: []
  extraVolumes: []
  extraContainers: []
  extraInitContainers: []
  serviceAccountName: ""
  # With neither a request nor a limit for memory, it requests 8Gi.
  resources:
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

sglang:
  enabled: false
  # Required if enabled: build deploy/Dockerfile.sglang and push it.
  image: ""
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # Tokens in a page, which is one block. Under 16 is slow.
  pageSize: 64
  replicas: 1
  args: []
  env: []
  envFrom: []
  extraVolumeMounts: []
  extraVolumes: []
  extraContainers: []
  extraInitContainers: []
  serviceAccountName: ""
  # With neither a request nor a limit for memory, it requests 8Gi.
  resources:
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# vllm-router in front of the vLLM engines, which then are a StatefulSet and publish KV events.
router:
  enabled: false
  # Required if enabled: build deploy/Dockerfile.router and push it.
  image: ""
  # Tokens in a block. Both the router and the engines are given it.
  blockSize: 16
  args: []
  resources:
    requests: {cpu: 1, memory: 1Gi}
  env: []
  envFrom: []
  extraVolumeMounts: []
  extraVolumes: []
  extraContainers: []
  extraInitContainers: []
  serviceAccountName: ""
