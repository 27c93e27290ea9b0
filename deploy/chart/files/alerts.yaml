# A Prometheus rule file. The chart replaces job="kvstore" with its own job.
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
