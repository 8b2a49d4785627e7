//! The checks of each tenant: its devices, its source, and the ways to its VTEPs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use evpulse_engine::{FabricView, Nic};
use evpulse_netlink::{AddressTables, Error, Follower, View, port_name};

use super::host_routes::SnatConnections;
use super::installation::Installation;
use super::report::SEE_LOG;
use super::report::{Check, Level, Report};
use super::tenant::{Answer, Tenant};
use super::{forwarding, host_routes, svi_routes};
use crate::cli::output::counted;
use crate::report::{remedy, route};
use evpulse_engine::SourceState;
use evpulse_engine::XdpMode;

/// For the kernel to list the tenants' rows.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const RESERVE: &str = "give the tenant a source MAC and addresses that nothing else has, \
                       this host included, and one source for each host";

/// Gives the NICs that face the fabric.
pub async fn examine(
    installation: &Installation,
    tenants: &[Tenant<'_>],
    connections: &SnatConnections,
    run_dir: &Path,
    report: &mut Report,
) -> anyhow::Result<Vec<Nic>> {
    let tables = AddressTables::read()?;
    let owner = run_dir.canonicalize().unwrap_or_else(|_| run_dir.into());
    let mut fabric = Follower::open(&owner.to_string_lossy()).await?;
    let vnis: Vec<_> = tenants.iter().map(|it| (it.vni, it.l3vni)).collect();
    let read = tokio::time::timeout(READ_TIMEOUT, fabric.read_routed(&vnis)).await;
    read.context("cannot read the kernel's tables")?;

    let view = fabric.view();
    if tenants.is_empty() {
        let remedy = "give a config with a tenant for this host: --config FILE";
        report.add(Check::Devices, Level::Skipped, "there is no tenant", remedy);
    }
    if !installation.running && !view.ports().is_empty() {
        let ports = counted(view.ports().len(), "monitor port");
        let message = format!("a daemon that has stopped left {ports}");
        let remedy = "start it again, or run `evpulse cleanup`";
        report.add(Check::Devices, Level::Warning, message, remedy);
    }
    let mut vteps = BTreeMap::new();
    for tenant in tenants {
        if devices(tenant, view, report) {
            source(tenant, view, report);
            routes(tenant, view, &tables, connections, report);
            let local = view.devices(tenant.vni).ok().and_then(|it| it.local);
            let known = view.known_vteps(tenant.vni);
            vteps.extend(known.iter().map(|&vtep| (vtep, local)));
        }
    }
    Ok(uplinks(installation, &fabric, vteps, report).await)
}

/// Whether the tenant has a usable bridge and VXLAN device.
fn devices(tenant: &Tenant, view: &View, report: &mut Report) -> bool {
    let (name, vni) = (tenant.name, tenant.vni);
    let mut fault = |level, what: String, remedy: &str| {
        let message = format!("tenant {name}: {what}");
        report.add(Check::Devices, level, message, remedy);
    };
    let devices = match view.devices(vni) {
        Ok(devices) => devices,
        Err(error) => {
            fault(
                Level::Broken,
                error.to_string(),
                &remedy::for_devices(&error, tenant.l3vni),
            );
            return false;
        }
    };
    let port = port_name(vni);
    if view.is_foreign(&port) {
        let what = format!("{port} exists, and is not this daemon's monitor port");
        let remedy = "if another evpulse made it, give that one's --run-dir; else rename it";
        fault(Level::Broken, what, remedy);
    }
    let vteps = view.known_vteps(vni).len();
    if vteps == 0 {
        let what = format!("{} knows no other VTEP", devices.vxlan.name);
        let remedy = "check that the BGP sessions are up and that the VNI is advertised \
                      (FRR: `show evpn vni`)";
        fault(Level::Warning, what, remedy);
    } else {
        let (vxlan, bridge) = (&devices.vxlan.name, &devices.bridge.name);
        let vteps = counted(vteps, "other VTEP");
        let message = format!("tenant {name}: VNI {vni} is {vxlan} in {bridge}, with {vteps}");
        report.ok(Check::Devices, message);
    }
    if let Some(routing) = &devices.routing {
        report.ok(Check::Devices, tenant.about(route::describe(routing)));
    }
    true
}

/// Whether packets find their way to the backends, and back.
fn routes(
    tenant: &Tenant,
    view: &View,
    tables: &AddressTables,
    connections: &SnatConnections,
    report: &mut Report,
) {
    let Ok(devices) = view.devices(tenant.vni) else {
        return;
    };
    let mut backends = tenant.backends(view);
    svi_routes::examine(tenant, &backends, (devices, view), tables, report);
    if let Some(routing) = &devices.routing {
        let faults = report.count(Level::Broken);
        forwarding::examine(tenant, &backends, (devices, view), report);
        // Silence shows nothing about the way back while probes do not leave this host.
        if tenant.has_host_fault || report.count(Level::Broken) > faults {
            backends.retain(|it| it.answer != Answer::Silence);
        }
        host_routes::examine(
            tenant,
            &backends,
            (routing, view),
            tables,
            connections,
            report,
        );
    }
}

fn source(tenant: &Tenant, view: &View, report: &mut Report) {
    let about = |what: &str| tenant.about(what);
    if let Some(holder) = (tenant.source).and_then(|source| view.holder(tenant.vni, &source)) {
        let message = about(&holder.to_string());
        return report.add(Check::Source, Level::Broken, message, RESERVE);
    }
    let Some(live) = tenant.live else {
        let message = about("the kernel's tables show no other holder");
        return report.ok(Check::Source, message);
    };
    let state = live.source.to_string();
    let message = about(live.problem.as_deref().unwrap_or(&state));
    match (live.source, &live.problem) {
        (SourceState::Conflict, _) => report.add(Check::Source, Level::Broken, message, RESERVE),
        (SourceState::Waiting, Some(_)) => {
            report.add(Check::Source, Level::Broken, message, SEE_LOG);
        }
        (SourceState::Waiting, None) => {
            report.add(Check::Source, Level::Warning, message, "try again shortly");
        }
        _ => report.ok(Check::Source, message),
    }
}

/// `vteps` has this host's own address towards each.
async fn uplinks(
    installation: &Installation,
    fabric: &Follower,
    vteps: BTreeMap<IpAddr, Option<IpAddr>>,
    report: &mut Report,
) -> Vec<Nic> {
    let (mut routed, mut failures) = (Vec::new(), BTreeSet::new());
    let mut unusable = BTreeMap::new();
    for (vtep, local) in vteps {
        match fabric.kernel().route(vtep, local).await {
            Ok(route) if !route.nics.is_empty() => routed.extend(route.nics),
            Err(Error::Uplink { name, reason }) => {
                unusable.insert(name, reason);
            }
            Ok(_) => failures.extend([format!("there is no route to VTEP {vtep}")]),
            Err(error) => failures.extend([error.to_string()]),
        }
    }
    for failure in failures {
        let cut_off = routed.is_empty() && unusable.is_empty();
        let level = if cut_off {
            Level::Broken
        } else {
            Level::Warning
        };
        let remedy = "check the underlay: `ip route get VTEP`";
        report.add(Check::Devices, level, failure, remedy);
    }

    let configured = installation
        .config
        .iter()
        .flat_map(|it| &it.host.dataplane.interfaces);
    let mut names: Vec<_> = configured.collect();
    if names.is_empty() && installation.xdp_mode() != XdpMode::Off {
        for (name, reason) in unusable {
            let remedy = "name the NICs that face the fabric in dataplane.interfaces";
            report.add(
                Check::Xdp,
                installation.without_xdp(),
                Error::Uplink { name, reason },
                remedy,
            );
        }
    }
    let mut nics = if names.is_empty() { routed } else { Vec::new() };
    let live = installation.status.iter().flat_map(|status| &status.nics);
    names.extend(live.map(|nic| &nic.name));
    for name in names {
        match fabric.view().nics(name) {
            Ok(below) => nics.extend(below),
            Err(error) => {
                let remedy = "correct dataplane.interfaces, or leave it out";
                report.add(Check::Devices, installation.without_xdp(), error, remedy);
            }
        }
    }
    nics.sort_by_key(|nic| nic.index);
    nics.dedup();
    nics
}
