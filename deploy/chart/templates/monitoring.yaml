{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kvstore.metadata" (list . "") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "kvstore.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: kv-metrics
      path: /metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "kvstore.job" . | quote }}}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvstore.metadata" (list . "") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $job := printf "job=%q" (include "kvstore.job" .) }}
  {{- $daemonset := printf "namespace=%q, daemonset=%q" .Release.Namespace (include "kvstore.name" .) }}
  {{- $engines := printf "container=~%q" (join "|" ($monitoring.engineContainers | default (list "vllm" "sglang"))) }}
  {{- $rules := .Files.Get "files/alerts.yaml" | replace `job="kvstore"` $job | replace `daemonset="kvstore"` $daemonset }}
  {{- $rules | replace `container=~"vllm|sglang"` $engines | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvstore.metadata" (list . "-grafana") | nindent 2 }}
    {{- merge (dict) $monitoring.labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  kvstore.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
