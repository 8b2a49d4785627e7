# Alerts for evpulse, on the series of a default scrape by a job named "evpulse".
groups:
  - name: evpulse
    rules:
      - alert: EvpulseDown
        expr: up{job="evpulse"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: evpulse on {{ $labels.instance }} does not answer
          description: Its results expire, and pools fall to when_stale. See `journalctl -u evpulse`.

      - alert: EvpulseStalled
        expr: evpulse_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The probe loop on {{ $labels.instance }} is making no progress
          description: Its results expire, and pools fall to when_stale. Look for CPU starvation.

      - alert: EvpulsePoolDown
        expr: evpulse_pools{status="error"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Every backend is down in {{ $value }} pools on {{ $labels.instance }}
          description: Run `evpulse status --state down`, then `evpulse explain BACKEND`.

      # Summed, so that a change of cause does not restart the wait.
      - alert: EvpulsePoolRefuses
        expr: sum without (cause) (evpulse_pools_refusing) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} pools on {{ $labels.instance }} refuse new connections"
          description: "`evpulse status` says why, under each pool's heading."

      - alert: EvpulseVipUnannounced
        expr: evpulse_vips_unannounced > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} sees {{ $value }} VIPs that no host announces"
          description: Clients cannot reach them. Run `evpulse status`, then `evpulse explain VIP`.

      - alert: EvpulseVipConflict
        expr: evpulse_vips{status="conflict"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} VIPs of {{ $labels.instance }} belong to somebody else"
          description: "`evpulse status` names the holder. Remove the address there, or change the frontend."

      - alert: EvpulseVipNotReady
        expr: >-
          evpulse_vips{status="failed"} > 0
          or evpulse_vips{status="no-output"} > 0
          or evpulse_vips_unreachable > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not serve {{ $value }} of its VIPs"
          description: A failover to this host would not work. `evpulse explain VIP` says what it lacks.

      - alert: EvpulseHostDrained
        expr: evpulse_host_drained == 1
        for: 4h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has been drained for 4 hours"
          description: It takes no VIP over. After the maintenance, run `evpulse undrain --host` there.

      - alert: EvpulsePoolDegraded
        expr: evpulse_pools{status="degraded"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Some backends are not up in {{ $value }} pools on {{ $labels.instance }}
          description: Run `evpulse status --state down`, then `evpulse explain BACKEND`.

      - alert: EvpulsePoolServesPolicy
        expr: >-
          evpulse_pools_serving{serving="reject"} > 0
          or evpulse_pools_serving{serving="all"} > 0
          or evpulse_pools_serving{serving="last"} > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} pools on {{ $labels.instance }} follow a policy: {{ $labels.serving }}"
          description: when_empty or when_stale decides, not health. `evpulse status` names the pools.

      - alert: EvpulseResultsStale
        expr: evpulse_backends{reason="stale"} > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The results of {{ $value }} backends have expired on {{ $labels.instance }}
          description: The fault is this host's. `evpulse status` ends with its warnings.

      - alert: EvpulseSourceNotAdvertised
        expr: evpulse_tenants{source="conflict"} > 0 or evpulse_tenants{source="waiting"} > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} tenants on {{ $labels.instance }} are not checked: {{ $labels.source }}"
          description: "`evpulse status` names what each waits for, or who holds its source."

      - alert: EvpulseOutputFailing
        expr: evpulse_output_up == 0 or evpulse_output_lag_seconds > 5
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.output }} on {{ $labels.instance }} does not follow the selection"
          description: "`evpulse status` has the output's error."

      - alert: EvpulseReloadRefused
        expr: evpulse_reload_refused == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The config file on {{ $labels.instance }} is not the one that runs
          description: A restart would fail. `evpulse reload` lists the problems.

      - alert: EvpulseLocalFaults
        expr: rate(evpulse_local_faults_total[5m]) / rate(evpulse_probes_total[5m]) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} repeats {{ $value | humanizePercentage }} of its probes"
          description: Full rings or pauses delay its verdicts. They count against no backend.

      - alert: EvpulseHostLosesProbes
        expr: evpulse_host_faults > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} loses its own probes: {{ $labels.cause }}"
          description: "`evpulse doctor` gives the remedy."

      - alert: EvpulseRepliesRejected
        expr: >-
          rate(evpulse_rejected_replies_total[5m])
          / ignoring (reason) group_left rate(evpulse_probes_total[5m]) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} rejects many replies: {{ $labels.reason }}"
          description: "`evpulse explain BACKEND` says what was wrong with a backend's."

      - alert: EvpulseProbesLate
        expr: histogram_quantile(0.99, rate(evpulse_scheduler_lag_seconds_bucket[5m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Probes on {{ $labels.instance }} go out {{ $value | humanizeDuration }} late
          description: Give evpulse more CPU, lengthen the intervals, or raise max_rate.

      - alert: EvpulseCertificateExpiring
        expr: evpulse_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A backend that {{ $labels.instance }} checks has under 14 days of its certificate left
          description: Renew it. `evpulse doctor` names the backend and the date.

      - alert: EvpulseOutOfFleet
        expr: evpulse_fleet_member == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is out of its fleet"
          description: If all hosts are, OVN and Octavia are not updated. `evpulse fleet` gives the cause.

      - alert: EvpulseNoQuorum
        expr: evpulse_fleet_backends{verdict="no-quorum"} > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} sees {{ $value }} backends with no quorum"
          description: They are out of shared outputs. `evpulse explain BACKEND` lists the votes.

      - alert: EvpulseHostIsolated
        expr: evpulse_fleet_isolated_hosts > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} sees {{ $value }} hosts that have lost most VTEPs"
          description: "`evpulse fleet` names them. Look at their BGP sessions."
