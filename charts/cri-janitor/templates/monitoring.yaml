{{- if .Values.monitoring.enabled }}
{{- $name := include "cri-janitor.fullname" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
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
  name: {{ $name }}-controller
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
{{- $text := .Files.Get "files/alerts.yaml" }}
{{- range list "agent" "controller" }}
{{- $text = replace (printf `"cri-janitor-%s"` .) (printf `"%s-%s"` $name .) $text }}
{{- end }}
{{- $rules := fromYaml $text }}
{{- $runbook := .Values.monitoring.runbookURL | default (index .Chart.Annotations "cri-janitor/runbook-url") }}
{{- if not (regexMatch "^(https?://|$)" $runbook) }}{{ fail "monitoring.runbookURL must begin with https:// or http://" }}{{ end }}
{{- range $rules.groups }}
{{- range .rules }}
{{- if $runbook }}{{ $_ := set .annotations "runbook_url" (replace "docs/operations.md" $runbook .annotations.runbook) }}{{ end }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- toYaml $rules | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.dashboardLabels }}
data:
  cri-janitor.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
