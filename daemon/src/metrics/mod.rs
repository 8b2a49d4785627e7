//! `GET /metrics`. Unless more [`Detail`] is asked for, the number of series does not depend on
//! the number of tenants, pools or backends.

mod fleet;
mod meter;
mod service;
mod text;

use std::fmt::Display;
use std::time::Duration;

use evpulse_engine::message::{Lag, Tally};
use evpulse_engine::{PoolStatus, Receive, SourceState, State};
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::meter::{BackendCounts, Meter};
use self::meter::{REASONS, RTT_BOUNDS_US, STATES, STEP_BOUNDS_US, STEPS};
pub use self::text::Format;
use self::text::Text;
use crate::schema::{BackendStatus, FleetReport, Health, HostFaultCause, Serving, Status};

/// The smallest thing that gets series of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Detail {
    #[default]
    Host,
    Pool,
    Backend,
}

/// What control knows at the moment of a scrape.
#[derive(Debug)]
pub struct Readings {
    /// Its pools have their backends only for [`Detail::Backend`].
    pub status: Status,
    /// One for each of `status.pools`.
    pub pools: Vec<BackendCounts>,
    pub health: Health,
    pub monitors: usize,
    pub reload_refused: bool,
    /// One for each of `status.outputs`.
    pub output_lags: Vec<Duration>,
    pub tally: Tally,
    pub meter: Meter,
    pub fleet: Option<FleetReport>,
}

pub fn render(readings: &Readings, detail: Detail, format: Format) -> String {
    let mut out = Text::new(format);
    daemon(&mut out, readings);
    states(&mut out, readings);
    service::host(&mut out, readings);
    probes(&mut out, readings);
    data_checks(&mut out, readings);
    fleet::host(&mut out, readings.fleet.as_ref());
    if detail >= Detail::Pool {
        pools(&mut out, readings);
        service::pools(&mut out, readings);
    }
    if detail >= Detail::Backend {
        backends(&mut out, &readings.status);
        fleet::votes(&mut out, &readings.status);
    }
    out.finish()
}

fn daemon(out: &mut Text, readings: &Readings) {
    let Readings { status, health, .. } = readings;
    out.gauge("build_info", "The daemon's version.")
        .sample(&[("version", &env!("CARGO_PKG_VERSION"))], 1);
    out.gauge("healthy", "Whether the probe loop is making progress.")
        .sample(&[], u8::from(health.healthy));
    out.gauge("config_generation", "Configs applied since the start.")
        .sample(&[], status.generation);
    out.gauge("reload_refused", "Whether the last reload was refused.")
        .sample(&[], u8::from(readings.reload_refused));
    out.gauge("warnings", "Warnings in the status.")
        .sample(&[], status.warnings.len());
    out.gauge("output_up", "Whether the last reconciliation worked.");
    for output in &status.outputs {
        let up = u8::from(output.error.is_none());
        out.sample(&[("output", &output.name)], up);
    }
    out.gauge("output_lag_seconds", "How long a selection waits for it.");
    for (output, lag) in status.outputs.iter().zip(&readings.output_lags) {
        out.sample(&[("output", &output.name)], lag.as_secs_f64());
    }
}

/// A sample for each of `values`, with how many of `found` it is.
fn tallied<T: Display + PartialEq>(
    out: &mut Text,
    label: &str,
    values: &[T],
    found: impl Iterator<Item = T> + Clone,
) {
    for value in values {
        let count = found.clone().filter(|it| it == value).count();
        out.sample(&[(label, value)], count);
    }
}

fn states(out: &mut Text, readings: &Readings) {
    use {PoolStatus as P, Serving as S, SourceState as T};
    let status = &readings.status;
    let (tenants, pools) = (status.tenants.iter(), status.pools.iter());
    let sum =
        |count: &dyn Fn(&BackendCounts) -> usize| readings.pools.iter().map(count).sum::<usize>();

    out.gauge("tenants", "Tenants, by the state of their source.");
    let all = [T::Waiting, T::Advertised, T::Conflict, T::NotOwner, T::Idle];
    tallied(out, "source", &all, tenants.map(|it| it.source));
    out.gauge("nics", "Uplinks, by where their replies are taken.");
    let all = [Receive::XdpNative, Receive::XdpGeneric, Receive::Port];
    let nics = status.nics.iter();
    tallied(out, "receive", &all, nics.map(|it| it.receive));
    out.gauge("pools", "Pools, by their status.");
    let all = [P::Online, P::Degraded, P::Error, P::Unknown];
    tallied(out, "status", &all, pools.clone().map(|it| it.status));
    out.gauge("pools_serving", "Pools, by what their selection rests on.");
    let all = [S::Healthy, S::Reject, S::All, S::Last];
    tallied(out, "serving", &all, pools.map(|it| it.serving));

    out.gauge("monitors", "Probe streams.")
        .sample(&[], readings.monitors);
    out.gauge("backends", "Backends of all pools, by state and reason.");
    for reason in REASONS {
        let count = sum(&|pool| pool.reasons[reason as usize]);
        out.sample(&[("state", &reason.state()), ("reason", &reason)], count);
    }
    out.gauge("backends_selected", "Backends that are selected.")
        .sample(&[], sum(&|pool| pool.selected));
    out.gauge("backends_drained", "Backends that are drained.")
        .sample(&[], sum(&|pool| pool.drained));
    out.gauge("backends_routed", "Backends that are reached by a route.")
        .sample(&[], sum(&|pool| pool.routed));
    out.counter("transitions", "Changes of a monitor's state.");
    for state in STATES {
        let count = readings.meter.transitions[state as usize];
        out.sample(&[("to", &state)], count);
    }
}

fn probes(out: &mut Text, readings: &Readings) {
    let (status, tally, meter) = (&readings.status, &readings.tally, &readings.meter);
    out.counter("probes", "Probes sent.")
        .sample(&[], tally.probes);
    out.counter("resends", "Unanswered probes that were sent once more.")
        .sample(&[], tally.resends);
    let stretch = status.stretch.values().copied().fold(1.0, f64::max);
    out.gauge(
        "interval_stretch_ratio",
        "By how much overload lengthens intervals.",
    )
    .sample(&[], stretch);
    out.gauge(
        "host_faults",
        "Faults of this host that lose probes, by cause.",
    );
    let causes = status.host_faults.iter().map(|it| it.cause);
    tallied(out, "cause", &HostFaultCause::ALL, causes);
    out.counter("replies", "Valid replies, by where they were taken.")
        .sample(&[("at", &"xdp")], status.replies.xdp)
        .sample(&[("at", &"port")], status.replies.port);
    out.counter("xdp_resets", "Valid replies whose RST the XDP filter sent.")
        .sample(&[], status.replies.reset_in_xdp.unwrap_or(0));
    out.counter("rejected_replies", "Frames not taken as replies.");
    for (reason, count) in &status.rejected {
        out.sample(&[("reason", reason)], count);
    }
    out.counter("timeouts", "Checks that failed for want of an answer.")
        .sample(&[], status.timeouts);
    out.counter("local_faults", "Probes repeated for a fault of this host.")
        .sample(&[], status.local_faults);
    out.histogram("round_trip_seconds", "From a probe to its reply.")
        .buckets(
            &[],
            &RTT_BOUNDS_US.map(|bound| f64::from(bound) / 1e6),
            &meter.rtt_counts,
            meter.rtt_sum_us as f64 / 1e6,
        );
    out.histogram(
        "scheduler_lag_seconds",
        "How long after their due time probes were sent.",
    )
    .buckets(
        &[],
        &Lag::BOUNDS_MS.map(|bound| bound as f64 / 1e3),
        &tally.lag.counts,
        tally.lag.sum.as_secs_f64(),
    );
}

fn data_checks(out: &mut Text, readings: &Readings) {
    out.histogram("check_step_seconds", "Steps of checks that carry data.");
    let bounds = STEP_BOUNDS_US.map(|bound| f64::from(bound) / 1e6);
    for (step, times) in STEPS.iter().zip(&readings.meter.steps) {
        let sum = times.sum_us as f64 / 1e6;
        out.buckets(&[("step", step)], &bounds, &times.counts, sum);
    }
    out.gauge(
        "certificate_expiry_timestamp_seconds",
        "When the first certificate of any backend expires.",
    );
    let pools = readings.pools.iter();
    match pools.filter_map(|it| it.certificate_expires).min() {
        Some(expires) => out.sample(&[], expires),
        None => out.sample(&[], "+Inf"),
    };
}

fn pools(out: &mut Text, readings: &Readings) {
    let pools = readings.status.pools.iter().zip(&readings.pools);
    out.gauge("pool_backends", "The pool's backends, by state.");
    for (it, counts) in pools.clone() {
        for state in STATES {
            out.sample(
                &[
                    ("tenant", &it.tenant),
                    ("pool", &it.name),
                    ("state", &state),
                ],
                counts.in_state(state),
            );
        }
    }
    out.gauge("pool_selected", "The pool's backends that are selected.");
    for (it, counts) in pools.clone() {
        let selected = counts.selected;
        out.sample(&[("tenant", &it.tenant), ("pool", &it.name)], selected);
    }
    out.gauge(
        "pool_certificate_expiry_timestamp_seconds",
        "When the first certificate of the pool's backends expires.",
    );
    for (it, counts) in pools {
        if let Some(expires) = counts.certificate_expires {
            out.sample(&[("tenant", &it.tenant), ("pool", &it.name)], expires);
        }
    }
}

fn backends(out: &mut Text, status: &Status) {
    let each = |out: &mut Text, value: fn(&BackendStatus) -> Option<f64>| {
        for it in &status.pools {
            for backend in &it.backends {
                let address = &backend.address;
                if let Some(value) = value(backend) {
                    out.sample(
                        &[
                            ("tenant", &it.tenant),
                            ("pool", &it.name),
                            ("backend", address),
                        ],
                        value,
                    );
                }
            }
        }
    };
    out.gauge("backend_up", "Whether the backend is up.");
    each(out, |it| Some((it.state == State::Up).into()));
    out.gauge("backend_selected", "Whether the backend is selected.");
    each(out, |it| Some(it.selected.into()));
    out.gauge(
        "backend_connections",
        "Connections that this host balances to it.",
    );
    each(out, |it| Some(it.connections? as f64));
    out.gauge("backend_round_trip_seconds", "Its last round trip.");
    each(out, |it| Some(it.rtt_us? as f64 / 1e6));
    out.gauge(
        "backend_loss_ratio",
        "The share of its recent probes that were lost.",
    );
    each(out, |it| it.loss);
    out.gauge(
        "backend_certificate_expiry_timestamp_seconds",
        "When its certificate expires.",
    );
    each(out, |it| {
        Some(it.certificate?.expires?.unix_timestamp() as f64)
    });
    out.counter("backend_transitions", "Changes of its state.");
    each(out, |it| Some(it.transitions as f64));
}
