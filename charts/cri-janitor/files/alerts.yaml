# Prometheus alert rules. They expect the scrape job to be named cri-janitor.
groups:
  - name: cri-janitor
    rules:
      - alert: CriJanitorDown
        expr: up{job="cri-janitor"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "cri-janitor on {{ $labels.instance }} does not answer, and the kubelet may have no runtime"
          runbook: docs/operations.md#crijanitordown

      - alert: CriJanitorFilesMayBeLost
        expr: time() - cri_janitor_last_possible_loss_time_seconds < 3600
        labels:
          severity: critical
        annotations:
          summary: "The kubelet on {{ $labels.instance }} may have deleted files through a mount"
          runbook: docs/operations.md#crijanitorfilesmaybelost

      - alert: CriJanitorGuardOff
        expr: cri_janitor_guard_off{reason="failed"} == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Nothing holds the kubelet's deletes on {{ $labels.instance }}, so mounted files can be lost"
          runbook: docs/operations.md#crijanitorguardoff

      - alert: CriJanitorGuardSwitchedOff
        expr: cri_janitor_guard_off{reason="switched-off"} == 1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "The settings on {{ $labels.instance }} switch the guard off, so mounted files can be lost"
          runbook: docs/operations.md#crijanitorguardswitchedoff

      - alert: CriJanitorProxyBypassed
        expr: cri_janitor_proxy_bypassed == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The kubelet on {{ $labels.instance }} does not use the proxy that runs there"
          runbook: docs/operations.md#crijanitorproxybypassed

      # From kube-state-metrics, since a pod that was never made has no target to be down.
      - alert: CriJanitorAgentMissing
        expr: |
          kube_daemonset_status_desired_number_scheduled{daemonset="cri-janitor-agent"}
            - kube_daemonset_status_number_ready{daemonset="cri-janitor-agent"} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} nodes have no ready cri-janitor agent"
          runbook: docs/operations.md#crijanitoragentmissing

      - alert: CriJanitorAbsent
        expr: absent(up{job="cri-janitor"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No cri-janitor is scraped, so its other alerts cannot fire"
          runbook: docs/operations.md#crijanitorabsent

      - alert: CriJanitorRestarting
        expr: changes(cri_janitor_start_time_seconds[15m]) > 3
        labels:
          severity: warning
        annotations:
          summary: "cri-janitor on {{ $labels.instance }} started {{ $value }} times in 15 minutes"
          runbook: docs/operations.md#crijanitorrestarting

      - alert: CriJanitorRelayOnly
        expr: cri_janitor_relay_only == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "cri-janitor on {{ $labels.instance }} only relays, and repairs nothing"
          runbook: docs/operations.md#crijanitorrelayonly

      - alert: CriJanitorConfigUnusable
        expr: cri_janitor_config_unusable == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The config file of cri-janitor on {{ $labels.instance }} is lost, empty or broken"
          runbook: docs/operations.md#crijanitorconfigunusable

      - alert: CriJanitorRuntimeUnavailable
        expr: |
          sum without (code) (rate(cri_janitor_call_errors_total{method="Status",code="Unavailable"}[3m]))
            / rate(cri_janitor_calls_total{method="Status"}[3m]) > 0.5
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "cri-janitor on {{ $labels.instance }} cannot reach the container runtime"
          runbook: docs/operations.md#crijanitorruntimeunavailable

      - alert: CriJanitorPodStuck
        expr: cri_janitor_oldest_stuck_pod_age_seconds > 600
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "A pod on {{ $labels.instance }} has been stuck for {{ $value | humanizeDuration }}: {{ $labels.cause }}"
          runbook: docs/operations.md#crijanitorpodstuck

      - alert: CriJanitorStatusHanging
        expr: max_over_time(cri_janitor_hung_statuses[3m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The runtime on {{ $labels.instance }} hangs on {{ $value }} status calls"
          runbook: docs/operations.md#crijanitorstatushanging

      - alert: CriJanitorRepairsFailing
        expr: |
          sum without (outcome) (increase(cri_janitor_repairs_total{outcome!="repaired"}[15m])) > 3
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Repairs of kind {{ $labels.kind }} keep failing on {{ $labels.instance }}"
          runbook: docs/operations.md#crijanitorrepairsfailing

      - alert: CriJanitorRepairsPaused
        expr: max_over_time(cri_janitor_repairs_paused[2m]) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "cri-janitor on {{ $labels.instance }} keeps hitting its limit on the rate of repairs"
          runbook: docs/operations.md#crijanitorrepairspaused

      - alert: CriJanitorWorkersBlocked
        expr: cri_janitor_blocked_workers > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} repair processes on {{ $labels.instance }} are blocked in the kernel"
          runbook: docs/operations.md#crijanitorworkersblocked

      - alert: CriJanitorApiServerUnreachable
        expr: cri_janitor_api_server_reachable == 0 unless cri_janitor_relay_only == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "cri-janitor on {{ $labels.instance }} cannot watch its pods, and so repairs no volume"
          runbook: docs/operations.md#crijanitorapiserverunreachable

      - alert: CriJanitorSweeperStalled
        expr: time() - cri_janitor_last_sweep_time_seconds > 600 unless cri_janitor_relay_only == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "cri-janitor on {{ $labels.instance }} has stopped looking for stuck pods"
          runbook: docs/operations.md#crijanitorsweeperstalled

      - alert: CriJanitorVolumesParked
        expr: cri_janitor_parked_volumes > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Volumes on {{ $labels.instance }} have been parked for an hour"
          runbook: docs/operations.md#crijanitorvolumesparked

      - alert: CriJanitorQuarantineNotEmpty
        expr: cri_janitor_quarantined_items > 0
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "Files that may be the only copy are in quarantine on {{ $labels.instance }}"
          runbook: docs/operations.md#crijanitorquarantinenotempty

      - alert: CriJanitorRolloutFailed
        expr: max(cri_janitor_rollout_phase{phase=~"RollingBack|RolledBack"}) == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The rollout of cri-janitor's proxy was rolled back"
          runbook: docs/operations.md#crijanitorrolloutfailed

      - alert: CriJanitorRolloutStalled
        expr: |
          max(cri_janitor_rollout_stalled) == 1
            or max(up{job="cri-janitor-rollout"}) == 0
            or max(kube_deployment_spec_replicas{deployment="cri-janitor-controller"}) unless max(up{job="cri-janitor-rollout"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The rollout of cri-janitor's proxy stands still, or its controller is down"
          runbook: docs/operations.md#crijanitorrolloutstalled

      - alert: CriJanitorNodesNotConverged
        expr: max by (progress) (cri_janitor_rollout_nodes{progress=~"unreachable|drifted|failed|stranded"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} nodes lack the declared proxy: they are {{ $labels.progress }}"
          runbook: docs/operations.md#crijanitornodesnotconverged
