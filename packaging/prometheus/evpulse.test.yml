# promtool test rules evpulse.test.yml: every alert fires for the host "bad", and none for "good".
# The tests after the first are of the alerts that depend on a sequence.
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
      - { series: 'evpulse_pools_refusing{instance="good", cause="drained"}', values: 0x20 }
      - { series: 'evpulse_pools_refusing{instance="bad", cause="drained"}', values: 1x20 }
      - { series: 'evpulse_vips{instance="good", status="standby"}', values: 1x20 }
      - { series: 'evpulse_vips{instance="good", status="conflict"}', values: 0x20 }
      - { series: 'evpulse_vips{instance="bad", status="conflict"}', values: 1x20 }
      - { series: 'evpulse_vips{instance="good", status="failed"}', values: 0x20 }
      - { series: 'evpulse_vips{instance="bad", status="failed"}', values: 1x20 }
      - { series: 'evpulse_vips_unannounced{instance="good"}', values: 0x20 }
      - { series: 'evpulse_vips_unannounced{instance="bad"}', values: 1x20 }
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
          - { labels: '{instance="bad"}', value: 20 }

  # The cause changes at every scrape on "bad". On "good" a pool starts, and a VIP fails over.
  - interval: 1m
    input_series:
      - { series: 'evpulse_pools_refusing{instance="bad", cause="down"}', values: 1 0 1 0 }
      - { series: 'evpulse_pools_refusing{instance="bad", cause="stale"}', values: 0 1 0 1 }
      - { series: 'evpulse_pools_refusing{instance="good", cause="pending"}', values: 0 0 1 0 }
      - { series: 'evpulse_vips_unannounced{instance="good"}', values: 0 0 1 0 }
    promql_expr_test:
      - expr: count by (instance, alertname) (count_over_time(ALERTS{alertstate="firing"}[4m]))
        eval_time: 3m
        exp_samples:
          - { labels: '{instance="bad", alertname="EvpulsePoolRefuses"}', value: 1 }

  # The maintenance of "good" takes three hours.
  - interval: 1m
    input_series:
      - { series: 'evpulse_host_drained{instance="good"}', values: 1x180 0x70 }
      - { series: 'evpulse_host_drained{instance="bad"}', values: 1x250 }
    promql_expr_test:
      - expr: count by (instance, alertname) (count_over_time(ALERTS{alertstate="firing"}[5h]))
        eval_time: 250m
        exp_samples:
          - { labels: '{instance="bad", alertname="EvpulseHostDrained"}', value: 1 }
