# plugin/package fills this in.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: janitor
spec:
  version: v@VERSION@
  homepage: "@HOMEPAGE@"
  shortDescription: Explain why a pod is stuck in Terminating
  description: |
    Asks cri-janitor's agent on a pod's node what blocks the pod, who holds it,
    and whether a force delete is safe. The cluster needs cri-janitor's Helm chart.
  platforms:
