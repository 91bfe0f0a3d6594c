# promtool test rules monitoring/alerts_test.yaml
# Each alert must fire for the node "bad" alone. The others come close: a blip, or another cause.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: CriJanitorDown
    interval: 1m
    input_series:
      - {series: 'up{job="cri-janitor",instance="bad"}', values: 1 0x120}
      - {series: 'up{job="cri-janitor",instance="good"}', values: 1x8 0 1x110}
      - {series: 'up{job="other",instance="good"}', values: 0x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorDown",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorFilesMayBeLost
    interval: 1m
    input_series:
      - {series: 'cri_janitor_last_possible_loss_time_seconds{instance="bad"}', values: 0x99 6000x20}
      - {series: 'cri_janitor_last_possible_loss_time_seconds{instance="good"}', values: 0x120}
      - {series: 'cri_janitor_last_possible_loss_time_seconds{instance="past"}', values: 60x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorFilesMayBeLost",alertstate="firing"})
        eval_time: 101m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorGuardOff
    interval: 1m
    input_series:
      - {series: 'cri_janitor_guard_off{instance="bad",reason="failed"}', values: 1x120}
      - {series: 'cri_janitor_guard_off{instance="good",reason="failed"}', values: 0x9 1 0x110}
      - {series: 'cri_janitor_guard_off{instance="good",reason="switched-off"}', values: 1x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorGuardOff",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorGuardSwitchedOff
    interval: 1m
    input_series:
      - {series: 'cri_janitor_guard_off{instance="bad",reason="switched-off"}', values: 1x120}
      - {series: 'cri_janitor_guard_off{instance="good",reason="failed"}', values: 1x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorGuardSwitchedOff",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorProxyBypassed
    interval: 1m
    input_series:
      - {series: 'cri_janitor_proxy_bypassed{instance="bad"}', values: 1x120}
      - {series: 'cri_janitor_proxy_bypassed{instance="good"}', values: 0x7 1x3 0x110}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorProxyBypassed",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorAgentMissing
    interval: 1m
    input_series:
      - {series: 'kube_daemonset_status_desired_number_scheduled{daemonset="cri-janitor-agent",instance="bad"}', values: 3x120}
      - {series: 'kube_daemonset_status_number_ready{daemonset="cri-janitor-agent",instance="bad"}', values: 2x120}
      - {series: 'kube_daemonset_status_desired_number_scheduled{daemonset="cri-janitor-agent",instance="good"}', values: 3x120}
      - {series: 'kube_daemonset_status_number_ready{daemonset="cri-janitor-agent",instance="good"}', values: 3x9 2x4 3x105}
      - {series: 'kube_daemonset_status_desired_number_scheduled{daemonset="other",instance="good"}', values: 3x120}
      - {series: 'kube_daemonset_status_number_ready{daemonset="other",instance="good"}', values: 0x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorAgentMissing",alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorAbsent
    interval: 1m
    input_series:
      - {series: 'up{job="cri-janitor",instance="gone"}', values: 1x5}
      - {series: 'up{job="other",instance="good"}', values: 1x120}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="CriJanitorAbsent",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{job="cri-janitor"}', value: 1}]
      - expr: ALERTS{alertname="CriJanitorAbsent"}
        eval_time: 4m
        exp_samples: []

  - name: CriJanitorRestarting
    interval: 1m
    input_series:
      - {series: 'cri_janitor_start_time_seconds{instance="bad"}', values: 0+60x120}
      - {series: 'cri_janitor_start_time_seconds{instance="good"}', values: 0x5 300x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorRestarting",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorRelayOnly
    interval: 1m
    input_series:
      - {series: 'cri_janitor_relay_only{instance="bad"}', values: 1x120}
      - {series: 'cri_janitor_relay_only{instance="good"}', values: 1 0x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorRelayOnly",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorConfigUnusable
    interval: 1m
    input_series:
      - {series: 'cri_janitor_config_unusable{instance="bad"}', values: 1x120}
      - {series: 'cri_janitor_config_unusable{instance="good"}', values: 1x3 0x4 1x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorConfigUnusable",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorRuntimeUnavailable
    interval: 1m
    input_series:
      - {series: 'cri_janitor_calls_total{instance="bad",method="Status"}', values: 0+12x120}
      - {series: 'cri_janitor_call_errors_total{instance="bad",method="Status",code="Unavailable"}', values: 0+12x120}
      - {series: 'cri_janitor_calls_total{instance="good",method="Status"}', values: 0+12x120}
      - {series: 'cri_janitor_call_errors_total{instance="good",method="Status",code="Unavailable"}', values: 0+1x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorRuntimeUnavailable",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorPodStuck
    interval: 1m
    input_series:
      - {series: 'cri_janitor_oldest_stuck_pod_age_seconds{instance="bad",cause="a"}', values: 0+60x120}
      - {series: 'cri_janitor_oldest_stuck_pod_age_seconds{instance="good",cause="a"}', values: 0x9 0+60x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorPodStuck",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorStatusHanging
    interval: 1m
    input_series:
      - {series: 'cri_janitor_hung_statuses{instance="bad"}', values: 1x4 0 1x4 0 1x120}
      - {series: 'cri_janitor_hung_statuses{instance="good"}', values: 0x9 5 0x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorStatusHanging",alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorRepairsFailing
    interval: 1m
    input_series:
      - {series: 'cri_janitor_repairs_total{instance="bad",kind="unmount",outcome="failed"}', values: 1+1x120}
      - {series: 'cri_janitor_repairs_total{instance="good",kind="unmount",outcome="failed"}', values: 1x120}
      - {series: 'cri_janitor_repairs_total{instance="good",kind="unmount",outcome="repaired"}', values: 0+9x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorRepairsFailing",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorRepairsPaused
    interval: 1m
    input_series:
      - {series: 'cri_janitor_repairs_paused{instance="bad"}', values: 1x4 0 1x120}
      - {series: 'cri_janitor_repairs_paused{instance="good"}', values: 0x9 1 0x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorRepairsPaused",alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorWorkersBlocked
    interval: 1m
    input_series:
      - {series: 'cri_janitor_blocked_workers{instance="bad"}', values: 1x120}
      - {series: 'cri_janitor_blocked_workers{instance="good"}', values: 0x9 1x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorWorkersBlocked",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorApiServerUnreachable
    interval: 1m
    input_series:
      - {series: 'cri_janitor_api_server_reachable{instance="bad"}', values: 0x120}
      - {series: 'cri_janitor_api_server_reachable{instance="good"}', values: 1x9 0x120}
      - {series: 'cri_janitor_api_server_reachable{instance="relay"}', values: 0x120}
      - {series: 'cri_janitor_relay_only{instance="relay"}', values: 1x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorApiServerUnreachable",alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorSweeperStalled
    interval: 1m
    input_series:
      - {series: 'cri_janitor_last_sweep_time_seconds{instance="bad"}', values: 60x120}
      - {series: 'cri_janitor_last_sweep_time_seconds{instance="good"}', values: 0+60x120}
      - {series: 'cri_janitor_last_sweep_time_seconds{instance="relay"}', values: 0x120}
      - {series: 'cri_janitor_relay_only{instance="relay"}', values: 1x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorSweeperStalled",alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorVolumesParked
    interval: 1m
    input_series:
      - {series: 'cri_janitor_parked_volumes{instance="bad"}', values: 1x120}
      - {series: 'cri_janitor_parked_volumes{instance="good"}', values: 1x30 0 1x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorVolumesParked",alertstate="firing"})
        eval_time: 70m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorQuarantineNotEmpty
    interval: 1m
    input_series:
      - {series: 'cri_janitor_quarantined_items{instance="bad"}', values: 2x120}
      - {series: 'cri_janitor_quarantined_items{instance="good"}', values: 2x6 0x120}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CriJanitorQuarantineNotEmpty",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: CriJanitorRolloutFailed
    interval: 1m
    input_series:
      - {series: 'cri_janitor_rollout_phase{phase="Running"}', values: 1x9 0x20}
      - {series: 'cri_janitor_rollout_phase{phase="RollingBack"}', values: 0x9 1 0x19}
      - {series: 'cri_janitor_rollout_phase{phase="RolledBack"}', values: 0x10 1x19}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CriJanitorRolloutFailed",alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count(ALERTS{alertname="CriJanitorRolloutFailed",alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{}', value: 1}]

  # It is well, then stands still, is well, does not answer, is well, and has no pod.
  - name: CriJanitorRolloutStalled
    interval: 1m
    input_series:
      - {series: 'cri_janitor_rollout_stalled', values: 0x19 1x19 0x19 stale}
      - {series: 'up{job="cri-janitor-rollout"}', values: 1x59 0x19 1x19 stale}
      - {series: 'kube_deployment_spec_replicas{deployment="cri-janitor-controller"}', values: 1x120}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CriJanitorRolloutStalled",alertstate="firing"})
        eval_time: 15m
        exp_samples: []
      - expr: count(ALERTS{alertname="CriJanitorRolloutStalled",alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{}', value: 1}]
      - expr: count(ALERTS{alertname="CriJanitorRolloutStalled",alertstate="firing"})
        eval_time: 55m
        exp_samples: []
      - expr: count(ALERTS{alertname="CriJanitorRolloutStalled",alertstate="firing"})
        eval_time: 75m
        exp_samples: [{labels: '{}', value: 1}]
      - expr: count(ALERTS{alertname="CriJanitorRolloutStalled",alertstate="firing"})
        eval_time: 95m
        exp_samples: []
      - expr: count(ALERTS{alertname="CriJanitorRolloutStalled",alertstate="firing"})
        eval_time: 115m
        exp_samples: [{labels: '{}', value: 1}]

  - name: CriJanitorNodesNotConverged
    interval: 1m
    input_series:
      - {series: 'cri_janitor_rollout_nodes{progress="drifted"}', values: 2x60}
      - {series: 'cri_janitor_rollout_nodes{progress="unreachable"}', values: 0x20 1x20 0x20}
      - {series: 'cri_janitor_rollout_nodes{progress="done"}', values: 9x60}
    promql_expr_test:
      - expr: count by (progress) (ALERTS{alertname="CriJanitorNodesNotConverged",alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{progress="drifted"}', value: 1}]
