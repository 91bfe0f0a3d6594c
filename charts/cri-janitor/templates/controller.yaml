{{- if .Values.proxy.enabled }}
{{- $name := printf "%s-controller" (include "cri-janitor.fullname" .) }}
{{- $proxy := .Values.proxy }}
{{- $controller := $proxy.controller }}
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
      "image" (include "cri-janitor.image" .)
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
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cri-janitor.labels" "controller" | nindent 4 }}
spec:
  replicas: 1
  {{- $rolling := dict "type" "RollingUpdate" "rollingUpdate" (dict "maxSurge" 1 "maxUnavailable" 0) }}
  strategy: {{ $controller.updateStrategy | default $rolling | toJson }}
  selector:
    matchLabels:
      {{- include "cri-janitor.labels" "controller" | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "cri-janitor.labels" "controller" | fromYaml) $controller.podLabels .Values.podLabels | toJson }}
      # A new pod is Ready at first, so `helm upgrade --wait` takes a new mode even after a rollback.
      annotations: {{ merge (dict "cri-janitor/mode" .Values.mode) $controller.podAnnotations .Values.podAnnotations | toJson }}
    spec:
      {{- include "cri-janitor.podSpecFields" . | nindent 6 }}
      serviceAccountName: {{ $controller.serviceAccount.name }}
      automountServiceAccountToken: true
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $controller.nodeSelector | toJson }}
      affinity: {{ toJson $controller.affinity }}
      tolerations:
        - {key: cri-janitor/not-ready, operator: Exists}
        # The off switch needs this pod, so it leaves a dead node soon.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
        {{- range $controller.tolerations }}
        - {{ toJson . }}
        {{- end }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      containers:
        - name: controller
          {{- include "cri-janitor.imageFields" . | nindent 10 }}
          args:
            - rollout
            - follow
            - --namespace={{ .Release.Namespace }}
            - --replica-set={{ $name }}-$(TEMPLATE_HASH)
            - --metrics-address=[$(POD_IP)]:9466
            {{- if $controller.serviceAccount.create }}
            - --own-account={{ $controller.serviceAccount.name }}
            {{- end }}
            {{- range $controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: TEMPLATE_HASH
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['pod-template-hash']"}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- range concat .Values.extraEnv $controller.extraEnv }}
            - {{ toJson . }}
            {{- end }}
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
          resources: {{ toJson $controller.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}
