# plugin/package fills this in.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: janitor
spec:
  version: v@VERSION@
  homepage: "@HOMEPAGE@"
  shortDescription: Explain what is stuck in Terminating
  description: |
    Follows a stuck pod, claim, volume or namespace to its root cause, and says
    what is safe to do. It needs only the right to read. With cri-janitor on the
    nodes it also names the process that holds a disk, and can free a pod.
  platforms:
