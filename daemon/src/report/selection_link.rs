//! The link of `explain` that says whether a backend is selected, and who keeps it out.

use evpulse_engine::health_table::PoolView;
use evpulse_engine::node::RunningPool;
use evpulse_engine::{Family, Reason};

use super::explain::Finding;
use super::reporter::Reporter;
use crate::schema::{Serving, ShortageCause, Verdict};

pub(super) fn selection_link(
    daemon: &Reporter<'_>,
    running: &RunningPool,
    index: usize,
    whole: &PoolView,
) -> Finding {
    let view = &whole.backends[index];
    let holders = (daemon.node).drain_holders(&running.pool.name, view.address);
    let remedies = Vec::from_iter(holders.iter().map(|it| it.remedy(view.address)));
    let names = Vec::from_iter(holders.iter().map(ToString::to_string));
    let (by, remedy) = (names.join(" and "), remedies.join(", and "));
    let (verdict, detail) = match (view.drained, holders.is_empty()) {
        (true, false) if view.reason != Reason::Disabled => {
            return (
                Verdict::Broken,
                format!("drained by {by}; to put it back, {remedy}"),
            );
        }
        (_, true) => return selection(daemon, running, index, whole),
        _ => selection(daemon, running, index, whole),
    };
    let reach = match view.drained {
        true => "",
        false => ", which this host's own selection does not follow",
    };
    (
        verdict,
        format!("{detail}. It is drained by {by}{reach}; to end that, {remedy}"),
    )
}

fn selection(
    daemon: &Reporter<'_>,
    running: &RunningPool,
    index: usize,
    whole: &PoolView,
) -> Finding {
    let (backend, view) = (&running.pool.backends[index], &whole.backends[index]);
    if view.selected {
        let role = if backend.backup { " as a backup" } else { "" };
        let detail = format!("selected{role}, with weight {}", view.weight);
        return (Verdict::Ok, detail);
    }
    let family = Family::of(backend.address().ip());
    let supply = daemon.supply(running);
    let shortage = supply.and_then(|it| it.shortage(it.of_family(family)?));
    let is_healthy = matches!(view.reason, Reason::Ok | Reason::Unmonitored);
    let detail = match (shortage, whole.serving.into()) {
        _ if view.reason == Reason::Disabled => "disabled; `enabled = true` puts it back",
        _ if view.drained => "drained; `evpulse undrain` puts it back",
        (Some(it), _) if is_healthy || it.cause == ShortageCause::TooFew => {
            return (Verdict::Broken, format!("not selected; {}", it.problem));
        }
        (None, _) if is_healthy && backend.backup => {
            let detail = match running.pool.healthy_needed(family) {
                1 => "an idle backup; it serves when no other backend does".to_owned(),
                needed => format!("an idle backup; it serves when fewer than {needed} others do"),
            };
            return (Verdict::Unused, detail);
        }
        (_, Serving::Healthy) => "not selected; other backends serve the pool",
        (_, Serving::Reject) => "not selected; the pool rejects new connections",
        (_, Serving::All) => "not selected, but the pool falls back to all its backends",
        (_, Serving::Last) => "not selected; the pool falls back to its last selection",
    };
    (Verdict::Broken, detail.to_owned())
}
