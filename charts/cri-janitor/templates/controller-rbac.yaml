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
  - {apiGroups: [apps], resources: [deployments], resourceNames: [cri-janitor-controller], verbs: [get]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [patch]}
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [rollout], verbs: [patch]}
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
{{- $text := .Files.Get "files/rbac.yaml" | replace "namespace: cri-janitor" (printf "namespace: %q" .Release.Namespace) }}
{{- range splitList "\n---\n" $text }}
{{- $object := fromYaml . }}
{{- $_ := set $object.metadata "annotations" (include "cri-janitor.keep" $ | fromYaml) }}
{{- with get $rules $object.kind }}{{ $_ := set $object "rules" (concat $object.rules .) }}{{ end }}
---
{{ toYaml $object }}
{{- end }}
{{- if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
---
{{ .Files.Get "files/node-policy.yaml" | replace ":cri-janitor:" (printf ":%s:" .Release.Namespace) }}
{{- end }}
{{- end }}
