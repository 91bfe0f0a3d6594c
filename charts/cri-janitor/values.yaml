# A comment that begins with two dashes goes into README.md, which scripts/render-chart writes.

# The image of the agent, the proxy and the rollout. A string such as REGISTRY/NAME:TAG may stand for all of this.
image:
  # -- It must name its registry. `localhost/cri-janitor` is what `ctr -n k8s.io images import` makes of a packaged image.
  repository: localhost/cri-janitor
  # -- A tag that never moves. With neither a tag nor a digest it is the chart's version, which a released chart pins by digest.
  tag: ""
  # -- Such as `sha256:…`. It takes precedence over the tag.
  digest: ""
  # -- Of the agent and the controller.
  pullPolicy: IfNotPresent
# -- For every pod of the chart and of its rollouts.
imagePullSecrets: []

# -- `observe`, `repair` or `force`, for the agent and for the proxy. A lower mode reaches every proxy at once.
mode: repair

# -- Any other key of the config file. With the proxy, it replaces each node's own file.
config: {}
#  patience: 1m
#  skip: [{namespace: databases}]
#  force: [{namespace: batch, labels: {restartable: "true"}}]

# -- Replaces `cri-janitor` in the names of the workloads and of what belongs to them. Their labels stay.
nameOverride: ""
# -- The same, and it takes precedence. A cluster has one release, so no name holds the release's.
fullnameOverride: ""

# -- Of every pod of the chart and of its rollouts. An empty name leaves the default.
priorityClassName: system-node-critical
# -- For the pods of the agent and the controller.
podLabels: {}
# -- For the pods of the agent and the controller.
podAnnotations: {}
# -- Variables for the agent and the controller, as in a pod's `env`.
extraEnv: []

rbac:
  # -- Without it, make the roles yourself under the names that `helm template` shows. The controller deletes its own when the proxy has left.
  create: true

serviceAccount:
  # -- Whether to make the agent's account.
  create: true
  # -- The agent's account.
  name: agent
  # -- For the agent's account.
  annotations: {}

# -- The agent's. One with required node terms of its own must keep off these nodes too.
# @default -- Not Fargate or virtual nodes
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
# -- The agent's. The default is a rolling update by `agent.maxUnavailable`.
updateStrategy: {}
# -- More flags for `cri-janitor agent`.
extraArgs: []

agent:
  # -- The nodes that get an agent, beside being Linux.
  nodeSelector: {}
  # -- The agent's.
  tolerations:
    - operator: Exists
  # -- The agent's.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # -- On the node's address. While a proxy runs on the node, the agent serves the proxy's metrics here.
  metricsPort: 9465
  # -- Variables for the agent alone, such as the `HTTPS_PROXY` that the kubelet has.
  env: []
  # -- A version that does not get ready stops after this many nodes.
  maxUnavailable: 10%

proxy:
  # -- Rolls the proxy out, which restarts each kubelet once.
  enabled: false
  # -- The pool, as node labels. With none it is every Linux host. A node that leaves it loses the proxy.
  pool: {}
  # -- How much of the pool has the version after each step.
  steps: [1, 10%, 50%, 100%]
  # -- Each goes through all the steps. With none, it is `mode` alone. None goes above `mode`.
  modes: []
  # -- How long each step is watched.
  soak: 10m
  # -- How many nodes are changed at once.
  batch: 10
  # -- How many more workloads may restart or stick on the canaries than chance accounts for.
  tolerance: 1
  # -- How long a node may be unhealthy before its host reverts by itself.
  revertAfter: 90s
  # -- How long to wait for a node's installer, and for its test pod.
  nodeTimeout: 5m
  # -- Also compare the kubelets' CRI errors. This grants `nodes/proxy`, with which the controller could exec into any pod.
  kubeletMetrics: false
  controller:
    # -- The nodes that may run the controller, beside being Linux.
    nodeSelector: {}
    # -- The controller's.
    affinity: {}
    # -- Beside those that it needs.
    tolerations: []
    # -- The controller's.
    resources:
      requests: {cpu: 10m, memory: 64Mi}
    # -- For the controller's pod alone.
    podLabels: {}
    # -- For the controller's pod alone.
    podAnnotations: {}
    # -- Variables for the controller alone.
    extraEnv: []
    # -- More flags for the controller.
    extraArgs: []
    # -- The default keeps the old pod until the new one works, so that a bad image cannot take the off switch away.
    updateStrategy: {}
    serviceAccount:
      # -- Whether to make the controller's account. It must outlast the release, until the proxy has left.
      create: true
      # -- The controller's account.
      name: rollout
      # -- For the controller's account.
      annotations: {}

monitoring:
  # -- Adds PodMonitors, alerts and a dashboard. It needs the Prometheus operator's custom resources.
  enabled: false
  # -- On the PodMonitors and the PrometheusRule, for your Prometheus's selectors.
  labels: {}
  # -- Between two scrapes.
  interval: 30s
  # -- Where your operators can read `docs/operations.md`. With none, a released chart links to its own, and any other sets no `runbook_url`.
  runbookURL: ""
  # -- On the dashboard's ConfigMap.
  dashboardLabels:
    grafana_dashboard: "1"
