{{- $name := include "cri-janitor.fullname" . }}
{{- $account := .Values.serviceAccount -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
data:
  config.toml: |
    {{- include "cri-janitor.config" . | trim | nindent 4 }}
{{- if $account.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account.name }}
  namespace: {{ .Release.Namespace }}
  {{- with $account.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
{{- if .Values.rbac.create }}
---
# For all else the agent uses its kubelet's credentials, which reach only its own node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-agent
rules:
  # The kubelet's FailedKillPod, which has the runtime's error.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # For `helm test`.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $name }}-agent]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-agent}
subjects:
  - {kind: ServiceAccount, name: {{ $account.name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- if hasPrefix "system-" .Values.priorityClassName }}
---
# GKE admits this priority outside kube-system only where a quota names it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ $name }}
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
  name: {{ $name }}-agent
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cri-janitor.labels" "agent" | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cri-janitor.labels" "agent" | nindent 6 }}
  minReadySeconds: 5
  {{- $rolling := dict "type" "RollingUpdate" "rollingUpdate" (dict "maxUnavailable" .Values.agent.maxUnavailable) }}
  updateStrategy: {{ .Values.updateStrategy | default $rolling | toJson }}
  template:
    metadata:
      labels: {{ merge (include "cri-janitor.labels" "agent" | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ merge (dict "cri-janitor/config" (include "cri-janitor.config" . | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      {{- include "cri-janitor.podSpecFields" . | nindent 6 }}
      serviceAccountName: {{ $account.name }}
      automountServiceAccountToken: true
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.agent.nodeSelector | toJson }}
      affinity: {{ .Values.affinity | default dict | toJson }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      # It enters the host through PID 1. A hostPath volume would pin the mounts of other pods.
      hostPID: true
      hostNetwork: true
      containers:
        - name: agent
          {{- include "cri-janitor.imageFields" . | nindent 10 }}
          args:
            - agent
            - --metrics-address=[$(HOST_IP)]:{{ .Values.agent.metricsPort }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: CRI_JANITOR_POD_ON_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- range concat .Values.extraEnv .Values.agent.env }}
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
        - {name: config, configMap: {name: {{ $name }}}}
