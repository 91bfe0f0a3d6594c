apiVersion: v1
kind: Namespace
metadata:
  name: cri-janitor
  labels:
    # The installer works on the host.
    pod-security.kubernetes.io/enforce: privileged
