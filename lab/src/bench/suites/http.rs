//! What HTTP and HTTPS checks cost, with nginx as every backend's application.

use std::net::SocketAddr;
use std::thread::sleep;

use anyhow::{Result, ensure};

use super::{ALL_CHECKERS, EVPULSE, cost, lateness};
use crate::bench::Bench;
use crate::bench::backends::OPEN_PORT;
use crate::bench::checker::{CheckType, Checker, CheckerKind, HOST_NAME, Job};
use crate::bench::evpulse::Evpulse;
use crate::bench::figures::Figures;
use crate::bench::trial::Trial;
use crate::servers::{Nginx, Request};
use crate::{Certificates, WAIT_TIMEOUT, pool_config, wait_until};

const PORT: u16 = 8080;
/// `https` checks this part of the backends, and so do the SYN probes whose lateness is measured.
const QUARTER: u32 = 4;
/// With fewer, the figure would be that of full handshakes.
const MIN_RESUMED_PERCENT: f64 = 95.0;

pub fn of_checks(bench: &Bench, figures: &mut Figures, check: CheckType) -> Result<()> {
    let count = match check {
        CheckType::Https => bench.options.backends / QUARTER,
        _ => bench.options.backends,
    };
    let job = Job {
        check,
        ..Job::new(bench.backends.targets(count, PORT))
    };
    bench.each(ALL_CHECKERS, |kind| {
        measure_cost(bench, figures, kind, &job)
    })?;
    bench.each(EVPULSE, |kind| measure_lateness(bench, figures, kind, &job))?;
    cost::baseline(bench, figures)
}

/// Starts an nginx on each TCP stack, for all of the stack's addresses.
fn start_servers(bench: &Bench, check: CheckType) -> Result<Vec<Nginx>> {
    let listen = format!("listen {PORT} backlog=4096");
    let listen = if check == CheckType::Https {
        let certificates = Certificates::new(bench.lab.spine(), "nginx");
        certificates.add_authority("ca")?;
        certificates.issue("server", "ca", &format!("DNS:{HOST_NAME}"))?;
        let present = Nginx::present(&certificates, "server");
        // No session may end during the longest window.
        let tls = "ssl_protocols TLSv1.3; ssl_ecdh_curve X25519; ssl_session_timeout 2h;";
        format!("{listen} ssl; {tls} {present}")
    } else {
        format!("{listen};")
    };
    let config = format!("server {{ {listen} return 200 \"ok\\n\"; }}");
    let start = |stack| Nginx::start(stack, &config);
    bench.backends.stacks.iter().map(start).collect()
}

fn measure_cost(bench: &Bench, figures: &mut Figures, kind: CheckerKind, job: &Job) -> Result<()> {
    let servers = start_servers(bench, job.check)?;
    let mut trial = Trial::run(bench, kind, job)?.without_false_results()?;
    let span = trial.window.span.clone();
    let mut requests = Vec::new();
    for nginx in &servers {
        let in_window = |it: &Request| span.contains(&it.time()) && it.status == "200";
        requests.extend(nginx.requests()?.into_iter().filter(in_window));
    }
    let count = requests.len() as f64;
    trial.rate = count / span.end.duration_since(span.start)?.as_secs_f64();
    let label = kind.name();
    cost::record(figures, label, &trial)?;

    let connections = trial.window.syns / trial.rate;
    figures.record(label, ("Connections for a request", ""), connections);
    let bytes: u64 = requests.iter().map(|it| it.length).sum();
    figures.record(label, ("Length of a request", "B"), bytes as f64 / count);
    if job.check == CheckType::Https {
        let resumed = 100.0 * requests.iter().filter(|it| it.resumed()).count() as f64 / count;
        figures.record(label, ("Sessions resumed", "%"), resumed);
        ensure!(
            resumed >= MIN_RESUMED_PERCENT,
            "only {resumed:.0}% of its connections resumed a TLS session"
        );
    }
    Ok(())
}

/// Runs the job again beside SYN probes, which alone are counted in the histogram of lateness.
fn measure_lateness(
    bench: &Bench,
    figures: &mut Figures,
    kind: CheckerKind,
    job: &Job,
) -> Result<()> {
    let label = format!("{}, SYN probes meanwhile", kind.name());
    bench.show(&label);
    let _servers = start_servers(bench, job.check)?;
    let probed: Vec<SocketAddr> =
        (bench.backends).targets(bench.options.backends / QUARTER, OPEN_PORT);
    let config = Evpulse::config(kind, job) + &pool_config("syn", "blue", &probed);
    let mut evpulse = Evpulse::start(bench, &config)?;
    let two_rounds = 2 * (job.targets.len() + probed.len()) as u64;
    wait_until("the first rounds of checks", 2 * WAIT_TIMEOUT, || {
        sleep(job.interval / 2);
        Ok(evpulse.checks()? >= two_rounds)
    })?;
    lateness::record_during(figures, &label, &evpulse, || {
        sleep(bench.options.window());
        Ok(())
    })?;
    let false_results = evpulse.false_results(job)?;
    ensure!(false_results == 0, "{label}: {false_results} false results");
    evpulse.stop()
}
