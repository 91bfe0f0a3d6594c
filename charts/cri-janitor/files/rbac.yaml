# What a rollout needs, and no more. The installer's pods get no token at all.
# Whoever may create pods in this namespace is root on every node, so guard it as you guard kube-system.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rollout
  namespace: cri-janitor
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cri-janitor-rollout
rules:
  # Labels carry each node's desired state. RBAC cannot limit a patch to them, so node-policy.yaml does.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  # Container restarts and stuck pods, on the sampled nodes.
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
  - {kind: ServiceAccount, name: rollout, namespace: cri-janitor}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rollout
  namespace: cri-janitor
rules:
  # The installers.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [create, list, watch, delete]
  # The test pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, watch, delete]
  # The rollout's state and its events. RBAC cannot limit `create` to a name.
  - apiGroups: [""]
    resources: [configmaps, events]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [rollout]
    verbs: [get, list, watch, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rollout
  namespace: cri-janitor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rollout}
subjects:
  - {kind: ServiceAccount, name: rollout, namespace: cri-janitor}
