# The agent, with the chart's defaults. Apply namespace.yaml first. scripts/render-chart writes this file.
---
# Source: cri-janitor/templates/agent.yaml
# GKE admits this priority outside kube-system only where a quota names it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: cri-janitor
  namespace: cri-janitor
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
---
# Source: cri-janitor/templates/agent.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: agent
  namespace: cri-janitor
---
# Source: cri-janitor/templates/agent.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: cri-janitor
  namespace: cri-janitor
data:
  config.toml: |
    mode = "repair"
---
# Source: cri-janitor/templates/plugin-rbac.yaml
# A request to free a pod is an entry in one of these two. Nodes look for them in kube-system, which no tenant can create.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cri-janitor-free
  namespace: kube-system
---
# Source: cri-janitor/templates/plugin-rbac.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: cri-janitor-free-force
  namespace: kube-system
---
# Source: cri-janitor/templates/agent.yaml
# For all else the agent uses its kubelet's credentials, which reach only its own node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cri-janitor-agent
rules:
  # The kubelet's FailedKillPod, which has the runtime's error.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # For `helm test`.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [cri-janitor-agent]
    verbs: [get]
---
# Source: cri-janitor/templates/plugin-rbac.yaml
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
# Source: cri-janitor/templates/agent.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cri-janitor-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cri-janitor-agent}
subjects:
  - {kind: ServiceAccount, name: agent, namespace: cri-janitor}
---
# Source: cri-janitor/templates/plugin-rbac.yaml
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
# Source: cri-janitor/templates/plugin-rbac.yaml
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
# Source: cri-janitor/templates/plugin-rbac.yaml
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
# Source: cri-janitor/templates/plugin-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cri-janitor-free-requests
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cri-janitor-free-requests}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# Source: cri-janitor/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cri-janitor-agent
  namespace: cri-janitor
  labels:
    app.kubernetes.io/name: cri-janitor
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cri-janitor
      app.kubernetes.io/component: agent
  minReadySeconds: 5
  updateStrategy: {"rollingUpdate":{"maxUnavailable":"10%"},"type":"RollingUpdate"}
  template:
    metadata:
      labels: {"app.kubernetes.io/component":"agent","app.kubernetes.io/name":"cri-janitor"}
      annotations: {"cri-janitor/config":"6a947dcd1e900f013c380ca3e19ead4c0d7ecc5a1b82facbfd951d8b21f830e9"}
    spec:
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      serviceAccountName: agent
      automountServiceAccountToken: true
      nodeSelector: {"kubernetes.io/os":"linux"}
      affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"eks.amazonaws.com/compute-type","operator":"NotIn","values":["fargate"]},{"key":"type","operator":"NotIn","values":["virtual-kubelet"]}]}]}}}
      tolerations: [{"operator":"Exists"}]
      # It enters the host through PID 1. A hostPath volume would pin the mounts of other pods.
      hostPID: true
      hostNetwork: true
      containers:
        - name: agent
          image: "localhost/cri-janitor:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --metrics-address=[$(HOST_IP)]:9465
          env:
            - name: CRI_JANITOR_POD_ON_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: metrics, containerPort: 9465}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # Generous, since a restart cures only a hang, and a starved node is slow to answer.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {"requests":{"cpu":"10m","memory":"32Mi"}}
          securityContext:
            privileged: true
          volumeMounts:
            - {name: config, mountPath: /etc/cri-janitor}
      volumes:
        - {name: config, configMap: {name: cri-janitor}}
