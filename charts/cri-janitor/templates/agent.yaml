apiVersion: v1
kind: ConfigMap
metadata:
  name: cri-janitor
  namespace: {{ .Release.Namespace }}
data:
  config.toml: |
    {{- include "cri-janitor.config" . | trim | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: agent
  namespace: {{ .Release.Namespace }}
---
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cri-janitor-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cri-janitor-agent}
subjects:
  - {kind: ServiceAccount, name: agent, namespace: {{ .Release.Namespace }}}
{{- if hasPrefix "system-" .Values.priorityClassName }}
---
# GKE admits this priority outside kube-system only where a quota names it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: cri-janitor
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName }}]}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cri-janitor-agent
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cri-janitor.labels" "agent" | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cri-janitor.labels" "agent" | nindent 6 }}
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ toJson .Values.agent.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "cri-janitor.labels" "agent" | nindent 8 }}
      annotations:
        cri-janitor/config: {{ include "cri-janitor.config" . | sha256sum }}
    spec:
      {{- include "cri-janitor.podSpecFields" . | nindent 6 }}
      serviceAccountName: agent
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.agent.nodeSelector | toJson }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      # It enters the host through PID 1. A hostPath volume would pin the mounts of other pods.
      hostPID: true
      hostNetwork: true
      containers:
        - name: agent
          image: {{ quote .Values.image }}
          args: [agent, "--metrics-address=[$(HOST_IP)]:{{ .Values.agent.metricsPort }}"]
          env:
            - name: CRI_JANITOR_POD_ON_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- range .Values.agent.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.agent.metricsPort }}}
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
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            privileged: true
          volumeMounts:
            - {name: config, mountPath: /etc/cri-janitor}
      volumes:
        - {name: config, configMap: {name: cri-janitor}}
