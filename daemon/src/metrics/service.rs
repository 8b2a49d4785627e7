//! Whether clients are served: pools that refuse connections, announced addresses and connections.

use evpulse_engine::vip::VipStatus;

use super::text::Text;
use super::{Readings, tallied};
use crate::schema::{PoolReport, ShortageCause, VipSummary};

const VIP_STATUSES: [VipStatus; 9] = [
    VipStatus::Announced,
    VipStatus::HandingOver,
    VipStatus::Standby,
    VipStatus::Waiting,
    VipStatus::NoBackend,
    VipStatus::NoOutput,
    VipStatus::Drained,
    VipStatus::Conflict,
    VipStatus::Failed,
];

/// If both families refuse, it is the cause of IPv4.
fn refusal(pool: &PoolReport) -> Option<ShortageCause> {
    let shortage = pool.shortages.iter().find(|it| it.refuses)?;
    Some(shortage.cause)
}

pub fn host(out: &mut Text, readings: &Readings) {
    let (status, pools) = (&readings.status, readings.pools.iter());
    out.gauge("pools_refusing", "Pools that refuse new connections.");
    let causes = status.pools.iter().filter_map(refusal);
    tallied(out, "cause", &ShortageCause::ALL, causes);
    out.gauge("pools_on_backups", "Pools in which a backup serves.")
        .sample(&[], pools.filter(|it| it.serves_backups).count());

    let vips = status.vips.iter();
    out.gauge("host_drained", "Whether this host is drained.")
        .sample(&[], u8::from(status.host_drained));
    out.gauge("vips", "Addresses to announce, by their status here.");
    tallied(
        out,
        "status",
        &VIP_STATUSES,
        vips.clone().map(|it| it.status),
    );
    out.gauge("vips_unannounced", "Those that no host announces.")
        .sample(&[], vips.clone().filter(|it| it.unannounced).count());
    out.gauge(
        "vips_unreachable",
        "Those for which this host lacks something.",
    )
    .sample(&[], vips.filter(|it| !it.missing.is_empty()).count());
}

pub fn pools(out: &mut Text, readings: &Readings) {
    let pools = readings.status.pools.iter();
    out.gauge("pool_refusing", "Whether the pool refuses new connections.");
    for it in pools.clone() {
        let refuses = u8::from(refusal(it).is_some());
        out.sample(&[("tenant", &it.tenant), ("pool", &it.name)], refuses);
    }
    out.gauge(
        "pool_connections",
        "The connections of the pool's backends.",
    );
    for (it, counts) in pools.zip(&readings.pools) {
        if let Some(count) = counts.connections {
            out.sample(&[("tenant", &it.tenant), ("pool", &it.name)], count);
        }
    }
    let mut each_vip = |name, help, value: fn(&VipSummary) -> bool| {
        out.gauge(name, help);
        for it in &readings.status.vips {
            let value = u8::from(value(it));
            out.sample(&[("tenant", &it.tenant), ("address", &it.address)], value);
        }
    };
    each_vip(
        "vip_announced_here",
        "Whether this host announces it.",
        |it| it.is_announced_here(),
    );
    each_vip("vip_unannounced", "Whether no host announces it.", |it| {
        it.unannounced
    });
}
