{{- /* The rights of files/rbac.yaml, which `cri-janitor rollout manifests` prints too, and the controller's own. */}}
{{- define "cri-janitor.controllerRules" -}}
ClusterRole:
  # Its ClusterRole becomes the owner of all that outlives the release, and is deleted last.
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [cri-janitor-rollout], verbs: [get, delete]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [cri-janitor-rollout], verbs: [patch]}
  {{- if .Values.proxy.kubeletMetrics }}
  - {apiGroups: [""], resources: [nodes/proxy], verbs: [get]}
  {{- end }}
Role:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cri-janitor-proxy], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ include "cri-janitor.fullname" . }}-controller], verbs: [get]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [patch]}
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [{{ .Values.proxy.controller.serviceAccount.name }}], verbs: [patch]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], resourceNames: [rollout], verbs: [patch]}
{{- end }}

{{- /* The controller needs its rights after the release is gone, and deletes them when no node has the proxy. */}}
{{- define "cri-janitor.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
kustomize.toolkit.fluxcd.io/prune: disabled
{{- end }}

{{- if .Values.proxy.enabled }}
{{- $rules := include "cri-janitor.controllerRules" . | fromYaml }}
{{- $account := .Values.proxy.controller.serviceAccount }}
{{- $text := .Files.Get "files/rbac.yaml" | replace "namespace: cri-janitor" (printf "namespace: %q" .Release.Namespace) }}
{{- range splitList "\n---\n" $text }}
{{- $object := fromYaml . }}
{{- $isAccount := eq $object.kind "ServiceAccount" }}
{{- $_ := set $object.metadata "annotations" (include "cri-janitor.keep" $ | fromYaml) }}
{{- if $isAccount }}{{ $_ := mergeOverwrite $object.metadata (pick $account "name" "annotations") }}{{ end }}
{{- range $object.subjects }}{{ $_ := set . "name" $account.name }}{{ end }}
{{- with get $rules $object.kind }}{{ $_ := set $object "rules" (concat $object.rules .) }}{{ end }}
{{- if ternary $account.create $.Values.rbac.create $isAccount }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
---
{{ .Files.Get "files/node-policy.yaml" | replace ":cri-janitor:rollout" (printf ":%s:%s" .Release.Namespace $account.name) }}
{{- end }}
{{- end }}
