{{- define "kvstore.vllm" -}}
command: [vllm, serve]
args:
  - {{ quote .Values.vllm.model }}
  - --port=8000
  - --kv-transfer-config
  - >-
    {"kv_connector": "KVStoreConnector",
    "kv_connector_module_path": "kvstore.integrations.vllm",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {{ include "kvstore.example.settings" . }}}
  {{- if .Values.router.enabled }}
  - --block-size={{ int .Values.router.blockSize }}
  - --enable-scale-out
  - --kv-events-config
  - '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}'
ports:
  - {name: kv-events, containerPort: 5557}
  - {name: kv-replay, containerPort: 5558}
  {{- end }}
env:
  - {name: VLLM_NO_USAGE_STATS, value: "1"}
{{- end }}

{{- if .Values.vllm.enabled }}
{{- $own := include "kvstore.vllm" . | fromYaml }}
{{- /* vllm-router takes KV events only from engines that it is given by name. */}}
{{- include "kvstore.example" (dict "root" . "name" "vllm" "own" $own "stateful" .Values.router.enabled) }}
{{- end }}
