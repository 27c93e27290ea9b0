{{- if .Values.grpc.enabled }}
{{- /* Routers want the pods that are ready. An operator's command must not skip the others unseen. */}}
{{- range $suffix := list "" "-fleet" }}
---
# Headless, since each pod has its own cache: a caller must pick one, not be balanced over them.
apiVersion: v1
kind: Service
metadata:
  {{- include "kvstore.metadata" (list $ $suffix) | nindent 2 }}
spec:
  clusterIP: None
  {{- if $suffix }}
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "kvstore.selector" $ | nindent 4 }}
  ports:
    # By number: before Kubernetes 1.32, a sidecar's ports are not found by name.
    - {name: grpc, port: {{ int $.Values.grpc.port }}}
{{- end }}
{{- end }}
