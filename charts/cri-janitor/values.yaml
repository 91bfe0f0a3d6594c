# The image of the agent, the proxy and the rollout, by a tag that never moves or by digest. It must name its registry.
# This one is what `ctr -n k8s.io images import` makes of the packaged archive, and no node can pull it from elsewhere.
image: localhost/cri-janitor:0.1.0
imagePullSecrets: []

# observe, repair or force, for the agent and for the proxy. A lower mode reaches every proxy at once.
mode: repair

# Any other key of the config file, which docs/commands.md lists. With the proxy, it replaces each node's own file.
config: {}
#  patience: 1m
#  skip: [{namespace: databases}]
#  force: [{namespace: batch, labels: {restartable: "true"}}]

# Of every pod of the chart. An empty name leaves the default.
priorityClassName: system-node-critical

agent:
  # The nodes that get an agent, beside being Linux.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # On the node's address. While a proxy runs on the node, the agent serves the proxy's metrics here.
  metricsPort: 9465
  # Such as the HTTPS_PROXY that the kubelet has.
  env: []
  # A version that does not get ready stops after this many nodes.
  maxUnavailable: 10%

# The proxy restarts each kubelet once. docs/rollout.md says what each of these does.
proxy:
  enabled: false
  # The pool, as node labels. With none it is every Linux node. A node that leaves it loses the proxy.
  pool: {}
  steps: [1, 10%, 50%, 100%]
  # Each goes through all the steps. With none, it is `mode` alone. None goes above `mode`.
  modes: []
  soak: 10m
  batch: 10
  tolerance: 1
  revertAfter: 90s
  nodeTimeout: 5m
  # Also compare the kubelets' CRI errors. This grants nodes/proxy, with which the controller could exec into any pod.
  kubeletMetrics: false
  controller:
    nodeSelector: {}
    tolerations: []
    resources:
      requests: {cpu: 10m, memory: 64Mi}

# Needs the Prometheus operator's custom resources.
monitoring:
  enabled: false
  # On the PodMonitor and the PrometheusRule, for your Prometheus's selectors.
  labels: {}
  interval: 30s
  # Where your operators can read docs/operations.md. Each alert's runbook_url is this with an anchor.
  runbookURL: docs/operations.md
  dashboardLabels:
    grafana_dashboard: "1"
