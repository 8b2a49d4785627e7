//! The checks of the host as a whole: kernel, privileges, conntrack, and what nftables needs.

use std::fs::File;
use std::io::ErrorKind;

use evpulse_ebpf::{Filter, missing_capabilities, pin_dir};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, socket};

use super::installation::Installation;
use super::report::{Check, Level, Report};
use crate::report::host_faults::CONNTRACK_REMEDY;
use evpulse_config::Config;
use evpulse_engine::{Family, XdpMode};
use evpulse_outputs::nftables::{nft, routing};
use evpulse_outputs::sysctl;

/// The share of the conntrack table, in percent, from which it is a warning and a fault.
const WARNING_PERCENT: u64 = 75;
const FULL: u64 = 95;

pub fn examine(installation: &Installation, report: &mut Report) {
    let release = rustix::system::uname();
    let release = release.release().to_string_lossy();
    report.ok(Check::Kernel, format!("Linux {release}"));
    if installation
        .config
        .as_ref()
        .is_some_and(Config::only_writes)
    {
        return report.ok(
            Check::Privileges,
            "a host that only writes for its fleet needs none",
        );
    }
    privileges(installation, report);
    if !installation.running {
        tun(report);
    }
    if installation.xdp_mode() != XdpMode::Off {
        xdp(installation, report);
    }
    conntrack(installation, report);
    if let Some(config) = &installation.config {
        outputs(config, installation, report);
    }
}

/// A daemon reports on its own outputs, but `config` may be one that it has yet to load.
fn outputs(config: &Config, installation: &Installation, report: &mut Report) {
    let mut warnings = Vec::new();
    if let Some(nftables) = &config.host.outputs.nftables {
        try_nft(report);
        let unreadable = |error| vec![format!("cannot read the routes: {error}").into()];
        let mut destinations = routing::Destinations::default();
        for pool in &config.pools {
            if let Some(tenant) = config.tenant_of(pool) {
                destinations.add(pool, tenant);
            }
        }
        let found = destinations.check(nftables.masquerade)().unwrap_or_else(unreadable);
        warnings.extend(found.iter().map(ToString::to_string));
    }
    warnings.extend(evpulse_outputs::unattended(&config.host));
    if let Some(status) = &installation.status {
        warnings.retain(|warning| !status.warnings.contains(warning));
    }
    for warning in warnings {
        let whole = (warning.as_str(), "see docs/nftables.md");
        let (message, remedy) = warning.rsplit_once("; ").unwrap_or(whole);
        report.add(Check::Outputs, Level::Warning, message, remedy);
    }
}

fn privileges(installation: &Installation, report: &mut Report) {
    let missing = missing_capabilities(installation.xdp_mode() != XdpMode::Off);
    if missing.is_empty() {
        return report.ok(Check::Privileges, "this user has the needed capabilities");
    }
    let (level, remedy) = match missing_capabilities(false).is_empty() {
        _ if installation.running => (Level::Skipped, "run doctor with sudo to try the kernel too"),
        true => (installation.without_xdp(), "grant them, or do without XDP"),
        false => (
            Level::Broken,
            "use sudo; the packaged service is granted them by its unit",
        ),
    };
    let message = format!("this user lacks {}", missing.join(", "));
    report.add(Check::Privileges, level, message, remedy);
}

fn tun(report: &mut Report) {
    let opened = File::options().read(true).write(true).open("/dev/net/tun");
    if let Err(error) = opened {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => "give it the usual mode: `chmod 666 /dev/net/tun`",
            _ => "run `modprobe tun`; in a container, pass the device in",
        };
        let message = format!("monitor ports need /dev/net/tun: {error}");
        report.add(Check::Kernel, Level::Broken, message, remedy);
    }
}

fn xdp(installation: &Installation, report: &mut Report) {
    if !missing_capabilities(true).is_empty() {
        return;
    }
    let sockets = socket(AddressFamily::XDP, SocketType::RAW, None);
    let sockets = sockets.map_err(|error: Errno| format!("cannot open an AF_XDP socket: {error}"));
    match sockets.and_then(|_| Filter::load(None).map_err(|error| error.to_string())) {
        Ok(_) => report.ok(Check::Kernel, "it takes the XDP filter and has AF_XDP"),
        Err(message) => {
            let remedy = "use Linux 5.18 or later with CONFIG_XDP_SOCKETS, \
                          or set dataplane.xdp_mode = \"off\"";
            report.add(Check::Kernel, installation.without_xdp(), message, remedy);
        }
    }
    if pin_dir("").is_none() {
        let message = "/sys/fs/bpf is no bpffs, so a restart detaches the filter, \
                       which resets some NICs";
        let remedy = "run `mount -t bpf bpf /sys/fs/bpf`";
        report.add(Check::Kernel, Level::Warning, message, remedy);
    }
}

fn conntrack(installation: &Installation, report: &mut Report) {
    const MAX: &str = "net.netfilter.nf_conntrack_max";
    let (Some(count), Some(max)) = (
        sysctl::read("net.netfilter.nf_conntrack_count"),
        sysctl::read(MAX),
    ) else {
        return report.ok(Check::Conntrack, "not loaded");
    };
    let message = format!("{count} of {max} entries are in use");
    let remedy = format!("a full table drops probes and new connections: {CONNTRACK_REMEDY}");
    // A limit of zero is none.
    match (count * 100).checked_div(max).unwrap_or(0) {
        FULL.. => report.add(Check::Conntrack, Level::Broken, message, &remedy),
        WARNING_PERCENT.. => report.add(Check::Conntrack, Level::Warning, message, &remedy),
        _ => report.ok(Check::Conntrack, message),
    }

    let config = installation.config.as_ref();
    let mut outputs = installation
        .status
        .iter()
        .flat_map(|status| &status.outputs);
    let balances = config.is_some_and(|config| config.host.outputs.nftables.is_some())
        || outputs.any(|output| output.name == "nftables");
    let switches = Family::BOTH.map(sysctl::bridge_netfilter);
    let on = switches.iter().filter(|name| sysctl::read(name) == Some(1));
    let off: Vec<_> = on.map(|name| format!("{name}=0")).collect();
    // With nothing tracked, no rule has turned conntrack on in this namespace.
    if !off.is_empty() && (balances || count > 0) {
        let mut message =
            "bridge netfilter is on, so probes through a bridge are tracked".to_owned();
        if balances {
            message += ", and clients inside a tenant cannot reach its frontends";
        }
        let remedy = format!("unless a firewall needs it: `sysctl {}`", off.join(" "));
        report.add(Check::Conntrack, Level::Warning, message, &remedy);
    }
}

fn try_nft(report: &mut Report) {
    if missing_capabilities(false).is_empty() {
        match nft::run("list tables\n") {
            Ok(()) => report.ok(Check::Outputs, "nft works"),
            Err(error) => {
                let remedy = "install nftables 1.0.6 or later, on a kernel with CONFIG_NF_TABLES";
                report.add(Check::Outputs, Level::Broken, format!("{error:#}"), remedy);
            }
        }
    }
}
