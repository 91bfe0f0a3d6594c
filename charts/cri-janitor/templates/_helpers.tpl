{{/* A cluster has one release, so the names are fixed. The argument is the component. */}}
{{- define "cri-janitor.labels" -}}
app.kubernetes.io/name: cri-janitor
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Helm reads every number as a float, which the config file refuses. */}}
{{- define "cri-janitor.config" -}}
{{- $config := merge (dict "mode" .Values.mode) .Values.config }}
{{- with get $config "max-repairs-per-minute" }}{{ $_ := set $config "max-repairs-per-minute" (int .) }}{{ end }}
{{- toToml $config }}
{{- end }}

{{/* What every pod of the chart and of its rollouts has, as JSON. */}}
{{- define "cri-janitor.podSpec" -}}
{{- $spec := dict }}
{{- with .Values.priorityClassName }}{{ $_ := set $spec "priorityClassName" . }}{{ end }}
{{- with .Values.imagePullSecrets }}{{ $_ := set $spec "imagePullSecrets" . }}{{ end }}
{{- toJson $spec }}
{{- end }}

{{- define "cri-janitor.podSpecFields" -}}
enableServiceLinks: false
{{- range $field, $value := include "cri-janitor.podSpec" . | fromJson }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}

{{/* After the proxy is switched off, the controller stays until it has taken the proxy off every node. */}}
{{- define "cri-janitor.hasController" -}}
{{- if .Values.proxy.enabled }}yes
{{- else if lookup "apps/v1" "Deployment" .Release.Namespace "cri-janitor-controller" }}
{{- if lookup "v1" "ConfigMap" .Release.Namespace "rollout" }}yes{{ end }}
{{- end }}
{{- end }}

{{/* The controller's pod and the uninstaller's. They talk only to the API server. */}}
{{- define "cri-janitor.rolloutPod" -}}
{{ include "cri-janitor.podSpecFields" . }}
serviceAccountName: rollout
automountServiceAccountToken: true
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.proxy.controller.nodeSelector | toJson }}
tolerations: {{ toJson .Values.proxy.controller.tolerations }}
securityContext: {runAsNonRoot: true, runAsUser: 65534}
{{- end }}

{{- define "cri-janitor.rolloutContainer" -}}
image: {{ quote .Values.image }}
resources: {{ toJson .Values.proxy.controller.resources }}
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}
