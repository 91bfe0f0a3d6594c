{{- if include "cri-janitor.hasController" . }}
# Whoever may create pods in this namespace is root on every node, so guard it as you guard kube-system.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rollout
  namespace: {{ .Release.Namespace }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cri-janitor-rollout
rules:
  # Labels carry the orders.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, patch]
  # The kubelet's count of CRI errors.
  - apiGroups: [""]
    resources: [nodes/proxy]
    verbs: [get]
  # Container restarts and stuck pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cri-janitor-rollout
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cri-janitor-rollout}
subjects:
  - {kind: ServiceAccount, name: rollout, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rollout
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [create, list, delete]
  # The test pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, delete]
  # The rollout's state. RBAC cannot limit `create` to a name.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [rollout]
    verbs: [get, update, delete]
  # The uninstaller stops the controller first.
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [cri-janitor-controller]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rollout
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rollout}
subjects:
  - {kind: ServiceAccount, name: rollout, namespace: {{ .Release.Namespace }}}
{{- end }}
