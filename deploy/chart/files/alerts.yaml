# A Prometheus rule file. The chart replaces job="kvstore", daemonset="kvstore" and
# container=~"vllm|sglang" with its own. The kube_* metrics are from kube-state-metrics.
groups:
  - name: kvstore
    rules:
      - alert: KVStoreDown
        expr: up{job="kvstore"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot be scraped. Its engines are probably missing."
      - alert: KVStoreRestarting
        expr: resets(kvstore_queried_blocks_total{job="kvstore", tier="host"}[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} keeps restarting, and loses its arena each time."
      - alert: KVStoreRedisDown
        expr: kvstore_redis_up{job="kvstore"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot reach Redis."
      - alert: KVStoreRedisSlow
        expr: >-
          quantile_over_time(0.5, kvstore_redis_round_trip_seconds{job="kvstore"}[5m]) > 0.05
          and kvstore_redis_up{job="kvstore"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A round trip from {{ $labels.pod }} to Redis takes over 50 ms."
      - alert: KVStoreCorruptBlocks
        expr: increase(kvstore_checksum_failures_total{job="kvstore"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} found corrupt blocks in Redis."
      - alert: KVStoreDiskDown
        expr: kvstore_disk_up{job="kvstore"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A drive of {{ $labels.pod }} is full, failing, slow or gone."
      - alert: KVStoreDiskCorruptBlocks
        expr: increase(kvstore_disk_checksum_failures_total{job="kvstore"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} found corrupt blocks on disk."
      # By what is dropped: the budget rarely reaches 0, since its last quarter is rationed.
      - alert: KVStoreDiskBudgetSpent
        expr: rate(kvstore_disk_dropped_blocks_total{job="kvstore", cause="write_budget"}[5m]) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.pod }} keeps blocks off its disk to stay within the write budget."
      - alert: KVStoreDroppingSaves
        expr: >-
          rate(kvstore_dropped_blocks_total{job="kvstore", cause!~"write_budget|no_room"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} keeps dropping saves: {{ $labels.cause }}."
      - alert: KVStorePrefetchTimeouts
        expr: >-
          sum without (reason) (rate(kvstore_prefetches_total{job="kvstore", reason="timeout"}[5m]))
          / sum without (reason) (rate(kvstore_prefetches_total{job="kvstore"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the prefetches of {{ $labels.pod }} time out."
      - alert: KVStoreArenaPinned
        expr: >-
          kvstore_pinned_bytes{job="kvstore", tier="host"}
          / kvstore_capacity_bytes{job="kvstore", tier="host"} > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 90% of the arena of {{ $labels.pod }} is pinned."
      - alert: KVStoreNotOn
        expr: kvstore_mode{job="kvstore", mode="on"} == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.pod }} was left off or read-only."
      # Of the tokens that the engines' own caches lacked, since those would hide a dead kvstore.
      # Against its own past, since no one rate is right for all traffic.
      - alert: KVStoreHitRateCollapsed
        expr: >-
          sum by (job) (rate(kvstore_prompt_tokens_total{job="kvstore", source=~"host|disk|remote"}[30m]))
          / sum by (job) (rate(kvstore_prompt_tokens_total{job="kvstore", source!="device"}[30m]))
          < 0.5 * (
          sum by (job) (rate(kvstore_prompt_tokens_total{job="kvstore", source=~"host|disk|remote"}[1d] offset 1h))
          / sum by (job) (rate(kvstore_prompt_tokens_total{job="kvstore", source!="device"}[1d] offset 1h))
          > 0.1)
          and sum by (job) (rate(kvstore_prompt_tokens_total{job="kvstore", source="computed"}[30m])) > 100
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate of {{ $labels.job }} is {{ $value | humanizePercentage }}, under half of the last day's."
      # For the whole release, since a node may well have no engine. An engine may take half an hour to start.
      - alert: KVStoreNoEngines
        expr: sum by (job) (kvstore_engines{job="kvstore"}) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No engine is attached to any service of {{ $labels.job }}."
      - alert: KVStoreEngineNotAttached
        expr: >-
          sum by (job, node) (kvstore_engines{job="kvstore"}) == 0
          and on (node) (
          kube_pod_info and on (namespace, pod) kube_pod_container_status_ready{container=~"vllm|sglang"} == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "An engine is serving on {{ $labels.node }}, but none is attached to kvstore there."
      - alert: KVStoreRolloutStuck
        expr: >-
          kube_daemonset_status_updated_number_scheduled{daemonset="kvstore"}
          < kube_daemonset_status_desired_number_scheduled{daemonset="kvstore"}
          and changes(kube_daemonset_status_updated_number_scheduled{daemonset="kvstore"}[15m]) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The upgrade of {{ $labels.namespace }}/{{ $labels.daemonset }} has stopped, with {{ $value }} of its pods replaced."
      # A pending pod counts as updated, and is not scraped, so no other alert sees it.
      - alert: KVStorePodsUnavailable
        expr: >-
          kube_daemonset_status_number_unavailable{daemonset="kvstore"} > 0
          and changes(kube_daemonset_status_updated_number_scheduled{daemonset="kvstore"}[15m]) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.daemonset }} has no ready pod on {{ $value }} of its nodes."
      - alert: KVStoreErasuresBehind
        expr: kvstore_erasures_behind_seconds{job="kvstore"} > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has not read the fleet's erasures for {{ $value | humanizeDuration }}."
