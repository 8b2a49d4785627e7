# promtool test rules evpulse.test.yml: every alert fires for the host "bad", and none for "good".
rule_files: [evpulse.rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{instance="good", job="evpulse"}', values: 1x20 }
      - { series: 'up{instance="bad", job="evpulse"}', values: 0x20 }
      - { series: 'evpulse_healthy{instance="good"}', values: 1x20 }
      - { series: 'evpulse_healthy{instance="bad"}', values: 0x20 }
      - { series: 'evpulse_pools{instance="good", status="error"}', values: 0x20 }
      - { series: 'evpulse_pools{instance="bad", status="error"}', values: 1x20 }
      - { series: 'evpulse_pools{instance="good", status="degraded"}', values: 0x20 }
      - { series: 'evpulse_pools{instance="bad", status="degraded"}', values: 1x20 }
      - { series: 'evpulse_pools_serving{instance="good", serving="healthy"}', values: 1x20 }
      - { series: 'evpulse_pools_serving{instance="good", serving="all"}', values: 0x20 }
      - { series: 'evpulse_pools_serving{instance="bad", serving="all"}', values: 1x20 }
      - { series: 'evpulse_backends{instance="good", reason="stale"}', values: 0x20 }
      - { series: 'evpulse_backends{instance="bad", reason="stale"}', values: 1x20 }
      - { series: 'evpulse_tenants{instance="good", source="conflict"}', values: 0x20 }
      - { series: 'evpulse_tenants{instance="bad", source="conflict"}', values: 1x20 }
      - { series: 'evpulse_output_lag_seconds{instance="good", output="nftables"}', values: 0.1x20 }
      - { series: 'evpulse_output_lag_seconds{instance="bad", output="nftables"}', values: 9x20 }
      - { series: 'evpulse_reload_refused{instance="good"}', values: 0x20 }
      - { series: 'evpulse_reload_refused{instance="bad"}', values: 1x20 }
      - { series: 'evpulse_probes_total{instance="good"}', values: 0+100x20 }
      - { series: 'evpulse_probes_total{instance="bad"}', values: 0+100x20 }
      - { series: 'evpulse_local_faults_total{instance="good"}', values: 0+1x20 }
      - { series: 'evpulse_local_faults_total{instance="bad"}', values: 0+9x20 }
      - { series: 'evpulse_rejected_replies_total{instance="good", reason="vtep"}', values: 0+1x20 }
      - { series: 'evpulse_rejected_replies_total{instance="bad", reason="vtep"}', values: 0+9x20 }
      - { series: 'evpulse_scheduler_lag_seconds_bucket{instance="good", le="0.2"}', values: 0+100x20 }
      - { series: 'evpulse_scheduler_lag_seconds_bucket{instance="bad", le="0.2"}', values: 0+50x20 }
      - { series: 'evpulse_scheduler_lag_seconds_bucket{instance="good", le="1.0"}', values: 0+100x20 }
      - { series: 'evpulse_scheduler_lag_seconds_bucket{instance="bad", le="1.0"}', values: 0+100x20 }
      - { series: 'evpulse_scheduler_lag_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x20 }
      - { series: 'evpulse_scheduler_lag_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x20 }
      # The test's clock starts in 1970. The host "plain" has seen no certificate.
      - { series: 'evpulse_certificate_expiry_timestamp_seconds{instance="good"}', values: 1296000x20 }
      - { series: 'evpulse_certificate_expiry_timestamp_seconds{instance="plain"}', values: Inf+0x20 }
      - { series: 'evpulse_certificate_expiry_timestamp_seconds{instance="bad"}', values: 1123200x20 }
      - { series: 'evpulse_fleet_member{instance="good"}', values: 1x20 }
      - { series: 'evpulse_fleet_member{instance="bad"}', values: 0x20 }
      - { series: 'evpulse_fleet_backends{instance="good", verdict="no-quorum"}', values: 0x20 }
      - { series: 'evpulse_fleet_backends{instance="bad", verdict="no-quorum"}', values: 1x20 }
      - { series: 'evpulse_fleet_isolated_hosts{instance="good"}', values: 0x20 }
      - { series: 'evpulse_fleet_isolated_hosts{instance="bad"}', values: 1x20 }
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 20m
        exp_samples:
          - { labels: '{instance="bad"}', value: 16 }
