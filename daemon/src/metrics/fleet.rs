//! The fleet's metrics. Outside a fleet they have no series.

use evpulse_engine::State;
use evpulse_engine::fleet::Participation;

use super::text::Text;
use crate::schema::{FleetReport, Status};

pub fn host(out: &mut Text, fleet: Option<&FleetReport>) {
    let mut family = |name, help, value: fn(&FleetReport) -> usize| {
        out.gauge(name, help);
        if let Some(fleet) = fleet {
            out.sample(&[], value(fleet));
        }
    };
    family("fleet_member", "Whether this host holds its lease.", |it| {
        it.member.into()
    });
    family("fleet_hosts", "Live hosts.", |it| it.hosts.len());
    family("fleet_isolated_hosts", "Live hosts that abstain.", |it| {
        let parts = it.hosts.iter().map(|host| host.tenants.values().max());
        parts
            .filter(|&part| part == Some(&Participation::Isolated))
            .count()
    });
    family(
        "fleet_drained_hosts",
        "Live hosts that are drained.",
        |it| it.hosts.iter().filter(|host| host.drained).count(),
    );
    family("fleet_disputed", "Backends voted up and down.", |it| {
        it.backends.disputed
    });
    out.gauge("fleet_backends", "The fleet's backends, by verdict.");
    if let Some(it) = fleet.map(|fleet| &fleet.backends) {
        out.sample(&[("verdict", &"up")], it.up)
            .sample(&[("verdict", &"down")], it.down)
            .sample(&[("verdict", &"no-quorum")], it.no_quorum);
    }
    out.gauge("fleet_writer", "Whether this host writes the output.");
    if let Some(fleet) = fleet {
        let own = fleet.hosts.iter().filter(|host| host.name == fleet.host);
        for output in own.flat_map(|host| &host.outputs) {
            let writes = fleet.member && fleet.writers.get(output) == Some(&fleet.host);
            out.sample(&[("output", output)], u8::from(writes));
        }
    }
    out.counter("fleet_writes", "Keys that this host has sent to etcd.");
    if let Some(fleet) = fleet {
        out.sample(&[], fleet.writes);
    }
}

pub fn votes(out: &mut Text, status: &Status) {
    out.gauge("backend_vote", "An observer's: 1 up, 0 down, -1 unknown.");
    for pool in &status.pools {
        for backend in &pool.backends {
            for (observer, vote) in backend.fleet.iter().flat_map(|fleet| &fleet.votes) {
                let value = match vote {
                    State::Up => 1,
                    State::Down => 0,
                    State::Unknown => -1,
                };
                out.sample(
                    &[
                        ("tenant", &pool.tenant),
                        ("pool", &pool.name),
                        ("backend", &backend.address),
                        ("observer", observer),
                    ],
                    value,
                );
            }
        }
    }
}
