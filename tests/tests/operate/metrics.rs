//! The metrics, the alert rules and the dashboard, checked with promtool.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use evpulse_lab::etcd::Etcd;
use evpulse_lab::{Daemon, Lab, WAIT_TIMEOUT, config, wait_until};
use serde_json::{Value, json};

use crate::{QUICK_CHECK, address, api, repository};

fn promtool(command: impl FnOnce(&mut Command) -> &mut Command) -> Result<()> {
    let output = command(&mut Command::new("promtool")).output();
    let output = output.context("cannot run promtool; `make deps` installs it")?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success(), said);
    Ok(())
}

pub fn scrape(daemon: &Daemon, query: &str) -> Result<String> {
    api::open(daemon, &format!("GET /metrics{query}"), "")?.text()
}

pub fn value(scrape: &str, series: &str) -> Result<f64> {
    let prefix = format!("evpulse_{series} ");
    let value = scrape.lines().find_map(|line| line.strip_prefix(&prefix));
    Ok(value
        .with_context(|| format!("no {series} in\n{scrape}"))?
        .parse()?)
}

/// Each of our series that `text` names, with the label matchers that follow it.
fn selectors(text: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    text.match_indices("evpulse_").map(|(start, _)| {
        let rest = &text[start..];
        let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let (name, rest) = rest.split_at(end.unwrap_or(rest.len()));
        let inside = rest.strip_prefix('{').and_then(|it| it.split('}').next());
        let matchers = inside.into_iter().flat_map(|it| it.split(','));
        (name, matchers.map(str::trim).collect())
    })
}

fn dashboard_queries() -> Result<Vec<String>> {
    let text = fs::read(repository("packaging/grafana/evpulse.json"))?;
    let dashboard: Value = serde_json::from_slice(&text)?;
    let panels = dashboard["panels"].as_array().context("no panels")?.iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    Ok(queries
        .map(|it| it.replace("$__rate_interval", "1m"))
        .collect())
}

/// promtool reads OpenMetrics only to fill a database, and then wants a time for each sample.
fn check_openmetrics(text: &str, dir: &Path) -> Result<()> {
    let timed = text.lines().map(|line| match line.starts_with('#') {
        true => format!("{line}\n"),
        false => format!("{line} 1700000000\n"),
    });
    let file = dir.join("openmetrics");
    fs::write(&file, timed.collect::<String>())?;
    let import = ["tsdb", "create-blocks-from", "openmetrics"];
    promtool(|it| it.args(import).arg(&file).arg(dir.join("blocks")))
}

#[test]
fn a_scrape_is_true_well_formed_and_has_what_rules_dashboard_and_docs_name() -> Result<()> {
    let lab = Lab::simulated()?;
    let (_backend, dir) = (lab.add_backend(2, 11)?, lab.dir());
    let (open, closed) = (address(11, 80), address(11, 81));
    let text = config(r#"w\"} 1 \\é"#, &[open, closed]) + QUICK_CHECK + "[output.nftables]\n";
    let daemon = &lab.host(1).start_daemon(&text)?;
    daemon.wait_backend(closed, "down", "refused")?;
    let mut host = String::new();
    wait_until("the metrics to show the backends", WAIT_TIMEOUT, || {
        host = scrape(daemon, "")?;
        Ok(value(&host, "round_trip_seconds_count")? > 2.0
            && value(&host, "output_lag_seconds{output=\"nftables\"}")? > 0.0
            && value(&host, "backends{state=\"up\",reason=\"ok\"}")? == 1.0)
    })?;
    for series in [
        "backends{state=\"down\",reason=\"refused\"}",
        "backends_selected",
        "pools{status=\"degraded\"}",
        "tenants{source=\"advertised\"}",
    ] {
        assert_eq!(value(&host, series)?, 1.0, "{series}");
    }
    assert!(value(&host, "transitions_total{to=\"down\"}")? >= 1.0);
    let probes = value(&host, "probes_total")?;
    assert_eq!(value(&host, "scheduler_lag_seconds_count")?, probes);

    let all = scrape(daemon, "?detail=backend")?;
    let labels = format!(r#"tenant="blue",pool="w\"}} 1 \\é",backend="{closed}""#);
    assert_eq!(value(&all, &format!("backend_up{{{labels}}}"))?, 0.0);
    fs::write(dir.join("scrape"), &all)?;
    let file = File::open(dir.join("scrape"))?;
    promtool(|it| it.args(["check", "metrics"]).stdin(file))?;
    let request = "GET /metrics?detail=backend\nAccept: application/openmetrics-text\r\n";
    let answer = api::open(daemon, request, "")?;
    assert!(
        answer
            .media_type
            .starts_with("application/openmetrics-text")
    );
    check_openmetrics(&answer.text()?, &dir)?;

    let etcd = Etcd::start(&lab)?;
    let shared = format!("[output.octavia]\nsocket = {:?}\n", dir.join("absent"));
    let writer = lab.host(3).start_daemon(&(etcd.config() + &shared))?;
    let mut in_fleet = String::new();
    wait_until("the host to be its fleet's writer", WAIT_TIMEOUT, || {
        in_fleet = scrape(&writer, "")?;
        Ok(in_fleet.contains("evpulse_fleet_writer{output=\"octavia\"} 1"))
    })?;
    let rules = fs::read_to_string(repository("packaging/prometheus/evpulse.rules.yml"))?;
    let queries = rules + &dashboard_queries()?.join("\n");
    assert!(selectors(&queries).count() > 20);
    for (name, matchers) in selectors(&queries) {
        let own = matchers.iter().filter(|it| !it.starts_with("instance="));
        let fits = |labels: &[&str]| own.clone().all(|it| labels.contains(it));
        let samples = host
            .lines()
            .chain(in_fleet.lines())
            .filter(|line| !line.starts_with('#'));
        let mut series = samples.flat_map(selectors);
        assert!(
            series.any(|(other, labels)| other == name && fits(&labels)),
            "a default scrape has no {name} {matchers:?}"
        );
    }
    let docs = fs::read_to_string(repository("docs/metrics.md"))?;
    let families = all.lines().filter(|line| line.starts_with("# TYPE"));
    let families: BTreeSet<_> = families.flat_map(selectors).map(|it| it.0).collect();
    assert_eq!(families, selectors(&docs).map(|it| it.0).collect());

    // More pools and backends make no more series.
    let more = evpulse_lab::pool_config("more", "blue", &[address(11, 82), address(12, 80)]);
    api::call(daemon, "POST /v1/apply", &more, 200)?;
    assert_eq!(scrape(daemon, "")?.lines().count(), host.lines().count());
    Ok(())
}

#[test]
fn the_alert_rules_fire_as_their_tests_say() -> Result<()> {
    let dir = repository("packaging/prometheus");
    promtool(|it| {
        it.args(["check", "rules", "evpulse.rules.yml"])
            .current_dir(&dir)
    })?;
    promtool(|it| {
        it.args(["test", "rules", "evpulse.test.yml"])
            .current_dir(&dir)
    })
}

#[test]
fn every_query_of_the_dashboard_is_promql() -> Result<()> {
    let queries = dashboard_queries()?.into_iter().enumerate();
    let rules = queries.map(|(n, query)| json!({"record": format!("panel{n}"), "expr": query}));
    let groups = json!({"groups": [{"name": "dashboard", "rules": rules.collect::<Vec<_>>()}]});
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dashboard.rules.yml");
    fs::write(&file, groups.to_string())?;
    promtool(|it| it.args(["check", "rules"]).arg(&file))
}
