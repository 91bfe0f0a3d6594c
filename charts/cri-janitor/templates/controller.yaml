{{- if .Values.proxy.enabled }}
{{- $proxy := .Values.proxy }}
{{- include "cri-janitor.checkProxy" $proxy }}
{{- $pool := list }}
{{- range $key, $value := $proxy.pool }}{{ $pool = append $pool (printf "%s=%s" $key $value) }}{{ end }}
# What the pool should have. The controller watches it, and takes the proxy off every node when it is gone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cri-janitor-proxy
  namespace: {{ .Release.Namespace }}
data:
  mode: {{ .Values.mode }}
  rollout.json: |
    {{- dict
      "selector" (join "," $pool)
      "image" .Values.image
      "steps" (toStrings $proxy.steps)
      "modes" ($proxy.modes | default (list .Values.mode))
      "soak" $proxy.soak
      "batch" (int $proxy.batch)
      "tolerance" (int $proxy.tolerance)
      "revertAfter" $proxy.revertAfter
      "nodeTimeout" $proxy.nodeTimeout
      "podSpec" (include "cri-janitor.podSpec" . | fromJson)
      | toPrettyJson | nindent 4 }}
  # Each node's label decides its mode. With the real one here, a change of mode would be a new version.
  config.toml: |
    {{- include "cri-janitor.config" (dict "Values" (dict "mode" "observe" "config" .Values.config)) | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cri-janitor-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cri-janitor.labels" "controller" | nindent 4 }}
spec:
  replicas: 1
  # The old pod stays until the new one works, so that a bad image cannot take the off switch away.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "cri-janitor.labels" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "cri-janitor.labels" "controller" | nindent 8 }}
      annotations:
        # A new pod is Ready at first, so `helm upgrade --wait` takes a new mode even after a rollback.
        cri-janitor/mode: {{ .Values.mode }}
    spec:
      {{- include "cri-janitor.podSpecFields" . | nindent 6 }}
      serviceAccountName: rollout
      automountServiceAccountToken: true
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $proxy.controller.nodeSelector | toJson }}
      tolerations:
        - {key: cri-janitor/not-ready, operator: Exists}
        # The off switch needs this pod, so it leaves a dead node soon.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
        {{- range $proxy.controller.tolerations }}
        - {{ toJson . }}
        {{- end }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      containers:
        - name: controller
          image: {{ quote .Values.image }}
          args:
            - rollout
            - follow
            - --namespace={{ .Release.Namespace }}
            - --replica-set=cri-janitor-controller-$(TEMPLATE_HASH)
            - --metrics-address=[$(POD_IP)]:9466
          env:
            - name: TEMPLATE_HASH
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['pod-template-hash']"}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: 9466}
          # It fails while the rollout is rolled back or stands still, which is how Helm and Argo CD learn of that.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ toJson $proxy.controller.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}
