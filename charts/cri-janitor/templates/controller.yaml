{{- if include "cri-janitor.hasController" . }}
{{- $pool := list }}
{{- range $key, $value := .Values.proxy.pool }}{{ $pool = append $pool (printf "%s=%s" $key $value) }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cri-janitor-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cri-janitor.labels" "controller" | nindent 4 }}
spec:
  # Two would take the rollout from each other.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "cri-janitor.labels" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "cri-janitor.labels" "controller" | nindent 8 }}
      annotations:
        cri-janitor/config: {{ include "cri-janitor.config" . | sha256sum }}
    spec:
      {{- include "cri-janitor.rolloutPod" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "cri-janitor.rolloutContainer" . | nindent 10 }}
          args:
            - rollout
            - control
            - --namespace={{ .Release.Namespace }}
            - --image={{ .Values.image }}
            - --selector={{ ternary (join "," $pool) "cri-janitor/no-node" .Values.proxy.enabled }}
            - --steps={{ join "," .Values.proxy.steps }}
            - --modes={{ join "," .Values.proxy.modes | default .Values.mode }}
            - --soak={{ .Values.proxy.soak }}
            - --batch={{ .Values.proxy.batch }}
            - --tolerance={{ .Values.proxy.tolerance }}
            - --revert-after={{ .Values.proxy.revertAfter }}
            - --node-timeout={{ .Values.proxy.nodeTimeout }}
            - --proxy-config=/etc/cri-janitor/config.toml
            - {{ printf "--pod-spec=%s" (include "cri-janitor.podSpec" .) | quote }}
          volumeMounts:
            - {name: config, mountPath: /etc/cri-janitor}
      volumes:
        - {name: config, configMap: {name: cri-janitor}}
---
# Gives each kubelet its runtime back before anything else is deleted. If this fails, the release stays.
apiVersion: batch/v1
kind: Job
metadata:
  name: cri-janitor-uninstall
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "cri-janitor.labels" "uninstall" | nindent 8 }}
    spec:
      {{- include "cri-janitor.rolloutPod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: uninstall
          {{- include "cri-janitor.rolloutContainer" . | nindent 10 }}
          args:
            - rollout
            - uninstall
            - --namespace={{ .Release.Namespace }}
            - --controller=cri-janitor-controller
            - --batch={{ .Values.proxy.batch }}
            - --node-timeout={{ .Values.proxy.nodeTimeout }}
{{- end }}
