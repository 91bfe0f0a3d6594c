apiVersion: v1
kind: Pod
metadata:
  name: {{ include "cri-janitor.fullname" . }}-test
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cri-janitor.labels" "test" | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "cri-janitor.podSpecFields" . | nindent 2 }}
  restartPolicy: Never
  serviceAccountName: {{ .Values.serviceAccount.name }}
  automountServiceAccountToken: true
  nodeSelector: {kubernetes.io/os: linux}
  # Any node will do that is not dead, and a small cluster may have only tainted ones.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}
  securityContext: {runAsNonRoot: true, runAsUser: 65534}
  containers:
    - name: test
      {{- include "cri-janitor.imageFields" . | nindent 6 }}
      args: [await-agents, {{ include "cri-janitor.fullname" . }}-agent]
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
