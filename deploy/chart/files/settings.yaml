# Every setting of kvstore, which the chart checks `config` against.
# tests/deploy/test_settings.py holds this file to kvstore's CacheConfig.

# What `config` takes. _settings.tpl has the formats. Limits are in bytes or seconds.
service:
  disk_threads: {format: count, max: 64}
  disk_timeout: {format: duration, max: 86400}
  eviction_policy: {format: choice, of: [default, lru]}
  hint_ttl: {format: duration, max: 86400}
  host_numa_nodes: {format: nodes}
  log_format: {format: choice, of: [plain, json]}
  log_level: {format: choice, of: [debug, info, warning, error]}
  max_message_size: {format: size, max: 2147483647}
  max_pinned: {format: size, withinArena: true}
  max_prefetches: {format: count}
  max_remembered_keys: {format: count}
  max_request_keys: {format: count}
  max_trace_size: {format: size}
  max_write_queue: {format: size, withinArena: true}
  prefetch_timeout: {format: duration, max: 86400}
  redis_connections: {format: count, max: 64}
  redis_key_prefix: {format: prefix}
  redis_timeout: {format: duration, max: 86400}
  redis_ttl: {format: duration, zero: true, max: 1000000000}
  require_salt: {format: boolean}
  service_timeout: {format: duration, max: 86400}
  tenant_share: {format: fraction, max: 1}
  tenant_shares: {format: fraction, max: 1, byTenant: true}
  trace_file: {format: path}
  trace_key_file: {format: path}

# What the chart sets itself, with the value that decides it.
chart:
  admin_token_file: auth.secret
  allow_unauthenticated: auth.allowUnauthenticated
  data_token_file: auth.secret
  disk_path: disk.hostPaths
  disk_size: disk.size
  disk_write_budget: disk.writeBudget
  drain_timeout: drainSeconds
  hint_token_file: auth.secret
  host_memory: hostMemory
  listen: grpc.enabled
  metrics_listen: metricsPort
  node_name: env
  redis_password_file: redis.password.secret
  redis_sentinel_password_file: redis.sentinelPassword.secret
  redis_url: redis.url
  socket_mode: mode
  tls_cert_file: tls.secret
  tls_client_ca_file: tls.mutual
  tls_key_file: tls.secret

# What only engines read.
engine:
  - block_size
  - cache_dtype
  - calculate_kv_scales
  - device
  - device_hint_share
  - enable_prefix_caching
  - generation
  - gpu_memory_utilization
  - hash_seed
  - host_memory_ratio
  - kv_cache_memory_bytes
  - kv_scales
  - legacy_names
  - num_gpu_blocks_override
  - offload_dtype
  - prefix_caching_hash_algo
  - read_former_names
  - require_service
  - service
  - store_tp_size
