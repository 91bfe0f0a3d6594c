{{/* Every template calls this first, so it also refuses values that lack this version's defaults. */}}
{{- define "cri-janitor.fullname" -}}
{{- if not .Values.rbac }}
{{- fail "--reuse-values leaves this version's new values out. Use --reset-then-reuse-values" }}
{{- end }}
{{- .Values.fullnameOverride | default .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{/* A selector cannot change, and `kubectl janitor` finds the agent by these. The argument is the component. */}}
{{- define "cri-janitor.labels" -}}
app.kubernetes.io/name: cri-janitor
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* A release puts its image's digest in an annotation. As a value, it would override the operator's tag. */}}
{{- define "cri-janitor.image" -}}
{{- $image := .Values.image }}
{{- if kindIs "string" $image }}
{{- $image }}
{{- else }}
{{- $released := ternary (index .Chart.Annotations "cri-janitor/image-digest") "" (empty $image.tag) }}
{{- $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}
{{- with $image.digest | default $released }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{- define "cri-janitor.imageFields" -}}
image: {{ include "cri-janitor.image" . | quote }}
{{- if kindIs "map" .Values.image }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}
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

{{/* What the schema cannot say, and the controller would refuse. The argument is the value `proxy`. */}}
{{- define "cri-janitor.checkProxy" -}}
{{- $last := "" }}
{{- range .steps }}
{{- $step := toString . }}
{{- $isSameKind := eq (hasSuffix "%" $step) (hasSuffix "%" $last) }}
{{- if and $isSameKind (le (trimSuffix "%" $step | atoi) (trimSuffix "%" $last | atoi)) }}
{{- fail "proxy.steps must rise: each counts the nodes of the steps before it" }}
{{- end }}
{{- $last = $step }}
{{- end }}
{{- end }}
