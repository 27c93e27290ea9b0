{{- define "kvstore.sglang" -}}
command: [python3, -m, sglang.launch_server]
args:
  - {{ print "--model-path=" .Values.sglang.model | quote }}
  # On "::" SGLang would refuse IPv4, which a pod with both families may be probed on.
  - --host={{ eq .Values.bindAddress "[::]" | ternary "$(POD_IP)" "0.0.0.0" }}
  - --port=8000
  - --page-size={{ int .Values.sglang.pageSize }}
  - --enable-unified-cache-external-linker
  - --unified-cache-external-linker-backend=dynamic
  - --unified-cache-external-linker-config
  - >-
    {"linker": "KVStoreLinker",
    "linker_module_path": "kvstore.integrations.sglang",
    "linker_extra_config": {{ include "kvstore.example.settings" . }}}
env:
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  # Or /health generates a token, and a busy engine fails its readiness probe.
  - {name: SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION, value: "0"}
  # All its ranks are in one pod. Without this it looks for a route to the internet.
  - {name: SGLANG_HOST_IP, value: 127.0.0.1}
{{- end }}

{{- if (.Values.sglang).enabled }}
{{- $own := include "kvstore.sglang" . | fromYaml }}
{{- include "kvstore.example" (dict "root" . "name" "sglang" "own" $own "stateful" false) }}
{{- end }}
