{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: cri-janitor
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels:
      {{- include "cri-janitor.labels" "agent" | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        - {targetLabel: job, replacement: cri-janitor}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- if .Values.proxy.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: cri-janitor-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels:
      {{- include "cri-janitor.labels" "controller" | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        - {targetLabel: job, replacement: cri-janitor-rollout}
{{- end }}
---
{{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range $rules.groups }}
{{- range .rules }}
{{- $_ := set .annotations "runbook_url" (replace "docs/operations.md" $.Values.monitoring.runbookURL .annotations.runbook) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: cri-janitor
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- toYaml $rules | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cri-janitor-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.dashboardLabels }}
data:
  cri-janitor.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
