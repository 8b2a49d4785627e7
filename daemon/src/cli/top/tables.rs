//! The rows of each table, the worst first.

use std::collections::BTreeMap;

use anstream::adapter::strip_str;
use evpulse_engine::{PoolStatus, Reason, State};
use ratatui::style::Style;
use ratatui::text::Span;

use crate::cli::columns::printable;
use crate::cli::events::{describe, describe_shortages};
use crate::cli::frontends::{self, Tone};
use crate::cli::status::{age, full_reason, location, percent, selection};
use crate::schema::BackendStatus;
use crate::schema::EventBody;
use crate::schema::Serving;
use crate::schema::{Shortage, Status, round_trip};

pub const PLAIN: Style = Style::new();
pub const FAINT: Style = Style::new().dim();
pub const GOOD: Style = Style::new().green();
pub const WARNING: Style = Style::new().yellow();
pub const BAD: Style = Style::new().red().bold();

pub const POOLS: &[&str] = &["POOL", "TENANT", "STATUS", "UP", "MEDIAN", "MAX", "SERVING"];
pub const VTEPS: &[&str] = &["VTEP", "UP", "MEDIAN", "MAX"];
pub const BACKENDS: &[&str] = &[
    "BACKEND", "POOL", "STATE", "REASON", "SELECTED", "CONNS", "VTEP", "RTT", "AGE", "LOSS",
    "CHANGES", "MAC",
];
pub const EVENTS: &[&str] = &["AGO", "EVENT"];

pub type Row = Vec<Span<'static>>;

pub fn cell(text: impl ToString, style: Style) -> Span<'static> {
    Span::styled(printable(text.to_string()), style)
}

fn optional(text: Option<String>) -> Span<'static> {
    text.map_or(cell("-", FAINT), |text| cell(text, PLAIN))
}

pub fn state_style(state: State) -> Style {
    match state {
        State::Up => GOOD,
        State::Down => BAD,
        State::Unknown => WARNING,
    }
}

/// Its rank, with the worst lowest, and its style.
fn pool_rank_and_style(status: PoolStatus) -> (u8, Style) {
    match status {
        PoolStatus::Error => (0, BAD),
        PoolStatus::Degraded => (1, WARNING),
        PoolStatus::Unknown => (2, WARNING),
        PoolStatus::Online => (3, GOOD),
    }
}

/// The checked backends of a pool or a VTEP.
#[derive(Default)]
struct Tally {
    up: usize,
    all: usize,
    round_trips: Vec<u64>,
}

impl Tally {
    fn add(&mut self, backend: &BackendStatus, state: State) {
        self.all += usize::from(!matches!(
            backend.reason,
            Reason::Unmonitored | Reason::Disabled
        ));
        if state == State::Up {
            self.up += 1;
            self.round_trips.extend(backend.rtt_us);
        }
    }

    /// In thousandths.
    fn share_up(&self) -> usize {
        (self.up * 1000).checked_div(self.all).unwrap_or(1000)
    }

    fn cells(mut self) -> [Span<'static>; 3] {
        self.round_trips.sort_unstable();
        let median = self.round_trips.get(self.round_trips.len() / 2);
        let style = match self.up {
            up if up == self.all => PLAIN,
            0 => BAD,
            _ => WARNING,
        };
        [
            cell(format_args!("{}/{}", self.up, self.all), style),
            optional(median.copied().map(round_trip)),
            optional(self.round_trips.last().copied().map(round_trip)),
        ]
    }
}

pub fn pools(status: &Status) -> Vec<Row> {
    let mut pools: Vec<_> = status.pools.iter().collect();
    pools.sort_by_key(|pool| {
        (
            !refuses(&pool.shortages),
            pool_rank_and_style(pool.status).0,
        )
    });
    let rows = pools.into_iter().map(|pool| {
        let mut tally = Tally::default();
        pool.backends.iter().for_each(|it| tally.add(it, it.state));
        let mut row = vec![
            cell(&pool.name, PLAIN),
            cell(&pool.tenant, PLAIN),
            cell(pool.status, pool_rank_and_style(pool.status).1),
        ];
        row.extend(tally.cells());
        row.push(match refuses(&pool.shortages) {
            true => cell(Serving::Reject, BAD),
            false => cell(pool.serving, serving_style(pool.serving)),
        });
        row
    });
    rows.collect()
}

fn refuses(shortages: &[Shortage]) -> bool {
    shortages.iter().any(|it| it.refuses)
}

pub fn frontends(status: &Status) -> Vec<Row> {
    let mut rows = Vec::from_iter(frontends::list(status).iter().map(|it| it.cells()));
    rows.sort_by_key(|row| row.iter().map(|it| it.1.min(Tone::Good)).min());
    let styled = |(text, tone)| match tone {
        Tone::Bad => cell(text, BAD),
        Tone::Warning => cell(text, WARNING),
        Tone::Good => cell(text, GOOD),
        Tone::Plain => cell(text, PLAIN),
        Tone::Faint => cell(text, FAINT),
    };
    rows.into_iter().map(|row| row.map(styled).into()).collect()
}

fn serving_style(serving: Serving) -> Style {
    match serving {
        Serving::Healthy => PLAIN,
        Serving::All | Serving::Last => WARNING,
        Serving::Reject => BAD,
    }
}

pub fn vteps(status: &Status) -> Vec<Row> {
    // Backends on this host have no VTEP, and are counted under their `location`.
    let mut vteps = BTreeMap::<_, Tally>::new();
    for backend in status.pools.iter().flat_map(|pool| &pool.backends) {
        if backend.vteps.is_empty()
            && let Some(place) = location(backend)
        {
            vteps
                .entry((None, place))
                .or_default()
                .add(backend, backend.state);
        }
        for &vtep in backend.vteps.iter() {
            let path = backend.paths.iter().find(|path| path.vtep == vtep);
            let state = path.map_or(backend.state, |path| path.state);
            vteps
                .entry((Some(vtep), String::new()))
                .or_default()
                .add(backend, state);
        }
    }
    let mut vteps = Vec::from_iter(vteps);
    vteps.sort_by_key(|(_, tally)| tally.share_up());
    let rows = vteps.into_iter().map(|((vtep, place), tally)| {
        let name = vtep.map_or(cell(place, PLAIN), |vtep| cell(vtep, PLAIN));
        std::iter::once(name).chain(tally.cells()).collect()
    });
    rows.collect()
}

pub fn backends(status: &Status) -> Vec<Row> {
    let pools = status.pools.iter();
    let mut backends: Vec<_> = pools
        .flat_map(|pool| pool.backends.iter().map(move |it| (&pool.name, it)))
        .collect();
    backends.sort_by_key(|(_, it)| match it.state {
        State::Down => 0,
        State::Unknown if !matches!(it.reason, Reason::Unmonitored | Reason::Disabled) => 1,
        _ if it.paths.iter().any(|path| path.state != State::Up) => 2,
        _ if !it.selected && !it.is_idle_backup() => 3,
        _ => 4,
    });
    let rows = backends.into_iter().map(|(pool, it)| {
        vec![
            cell(it.address, PLAIN),
            cell(pool, PLAIN),
            cell(it.state, state_style(it.state)),
            cell(full_reason(it), PLAIN),
            cell(selection(it), if it.drained { WARNING } else { PLAIN }),
            cell(
                it.connections.map(|it| it.to_string()).unwrap_or_default(),
                PLAIN,
            ),
            optional(location(it)),
            optional(it.rtt_us.map(round_trip)),
            optional(it.age_ms.map(age)),
            optional(it.loss.map(percent)),
            cell(it.transitions, PLAIN),
            match &it.route {
                Some(route) => cell(format_args!("route {}", route.prefix), PLAIN),
                None => optional(it.mac.map(String::from)),
            },
        ]
    });
    rows.collect()
}

/// An event in the words of `evpulse events`.
pub fn event(body: &EventBody) -> Option<Span<'static>> {
    let style = match body {
        EventBody::Backend { backend, .. } => state_style(backend.state),
        EventBody::Pool { shortages, .. } if refuses(shortages) => BAD,
        EventBody::Pool { status, .. } => pool_rank_and_style(*status).1,
        EventBody::Tenant { tenant } if tenant.problem.is_some() => WARNING,
        EventBody::Lagged { .. } | EventBody::Heartbeat { .. } => WARNING,
        _ => PLAIN,
    };
    Some(cell(strip_str(&describe(body)?), style))
}

/// What is wrong with the host itself, and then with its addresses and pools.
pub fn problems(status: &Status) -> Vec<String> {
    let tenants = status
        .tenants
        .iter()
        .map(|it| ("tenant", &it.name, &it.problem));
    let outputs = status
        .outputs
        .iter()
        .map(|it| ("output", &it.name, &it.error));
    let nics = status.nics.iter().map(|it| ("NIC", &it.name, &it.problem));
    let named = tenants.chain(outputs).chain(nics);
    let pools = status.pools.iter().filter(|it| !it.shortages.is_empty());
    let pools = pools.map(|it| format!("pool {}{}", it.name, describe_shortages(&it.shortages)));
    named
        .filter_map(|(kind, name, problem)| Some(format!("{kind} {name}: {}", problem.as_ref()?)))
        .chain(status.warnings.iter().cloned())
        .chain(frontends::missing(status))
        .chain(pools)
        .collect()
}
