{{- if eq .Values.mode "daemonset" }}
{{- $set := .Values.daemonset }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kvstore.metadata" (list . "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvstore.selector" . | nindent 6 }}
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    # No surge: a service does not start while another holds the socket or a disk's folder.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $set.maxUnavailable }}}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvstore
        {{- include "kvstore.selector" . | nindent 8 }}
        {{- include "kvstore.labels" . | nindent 8 }}
        {{- with $set.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        {{- include "kvstore.configChecksum" . | nindent 8 }}
        {{- with $set.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "kvstore.podDefaults" (list . $set) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
      {{- range $field := list "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
      {{- with get $set $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if or $set.prepareHostPath $set.extraInitContainers }}
      initContainers:
        {{- if $set.prepareHostPath }}
        # The kubelet makes the folder root's, and fsGroup does not apply to a host path. An owner
        # needs no capability to give a folder to its own group.
        {{- $folders := "/run/kvstore" }}
        {{- range include "kvstore.disk.mounts" . | fromYamlArray }}
        {{- $folders = print $folders " " .mountPath }}
        {{- end }}
        - name: prepare
          {{- include "kvstore.image" . | nindent 10 }}
          command: [sh, -c, "chgrp {{ int64 .Values.runAsGroup }} {{ $folders }} && chmod 2770 {{ $folders }}"]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsUser: 0
            runAsGroup: {{ int64 .Values.runAsGroup }}
            readOnlyRootFilesystem: true
            {{- include "kvstore.confined" . | nindent 12 }}
          volumeMounts:
            - {name: kvstore-socket, mountPath: /run/kvstore}
            {{- with include "kvstore.disk.mounts" . }}{{ trim . | nindent 12 }}{{ end }}
        {{- end }}
        {{- include "kvstore.items" $set.extraInitContainers | indent 8 }}
      {{- end }}
      containers:
        - {{ include "kvstore.container" . | indent 10 | trim }}
        {{- include "kvstore.items" $set.extraContainers | indent 8 }}
      volumes:
        {{- include "kvstore.volumes" . | nindent 8 }}
{{- end }}
