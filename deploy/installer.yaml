# Installs cri-janitor on the host of each node that asks for it:
#   kubectl label node NODE cri-janitor/installer=installer cri-janitor/mode=observe
# Deleting this, or one of its pods, uninstalls nothing. The label cri-janitor/mode=uninstall does.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: installer
  namespace: cri-janitor
  labels:
    app.kubernetes.io/name: cri-janitor
spec:
  selector:
    matchLabels:
      cri-janitor/installer: installer
  # A node that reverts a new image never gets ready, which stops the update there.
  minReadySeconds: 60
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cri-janitor
        cri-janitor/installer: installer
    spec:
      nodeSelector:
        cri-janitor/installer: installer
      tolerations:
        - operator: Exists
      # It reads and annotates its own node with the kubelet's credentials.
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true
      hostNetwork: true
      containers:
        - name: installer
          image: localhost/cri-janitor:0.2.0
          args: [installer, run, --binary=/usr/bin/cri-janitor, --node-name=$(NODE), --name=$(INSTALLER)]
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: INSTALLER
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['cri-janitor/installer']"}}
          securityContext:
            privileged: true
          # Quick until the node is installed, however long that takes, and seldom from then on.
          startupProbe:
            exec: {command: [/usr/bin/cri-janitor, installer, ready]}
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 1000000
          readinessProbe:
            exec: {command: [/usr/bin/cri-janitor, installer, ready]}
            periodSeconds: 30
            timeoutSeconds: 15
          resources:
            requests: {cpu: 1m, memory: 16Mi}
