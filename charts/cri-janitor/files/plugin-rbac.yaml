# The roles for `kubectl janitor`, which the chart binds to no user. Without Helm, `kubectl apply` takes this file as it is.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cri-janitor-reader
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [list]
  # One that does not answer holds every namespace.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [list]
  # What can refuse a kubelet's delete, and whether a webhook is up.
  - apiGroups: [admissionregistration.k8s.io]
    resources:
      - validatingwebhookconfigurations
      - mutatingwebhookconfigurations
      - validatingadmissionpolicies
      - validatingadmissionpolicybindings
    verbs: [list]
  - apiGroups: [""]
    resources: [services]
    verbs: [get]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
# A request to free a pod is an entry in one of these two. Nodes look for them in kube-system, which no tenant can create.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cri-janitor-free
  namespace: kube-system
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cri-janitor-free-force
  namespace: kube-system
---
# `kubectl janitor free`, for any pod of the cluster. It also needs cri-janitor-reader.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cri-janitor-free
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cri-janitor-free]
    verbs: [get, patch]
---
# The same, and `free --force`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cri-janitor-free-force
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cri-janitor-free, cri-janitor-free-force]
    verbs: [get, patch]
---
# The agent and the proxy read the requests with their kubelet's credentials.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cri-janitor-free-requests
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cri-janitor-free, cri-janitor-free-force]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cri-janitor-free-requests
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cri-janitor-free-requests}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
