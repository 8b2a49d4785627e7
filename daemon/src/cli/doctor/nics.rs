//! The checks of each NIC that faces the fabric: XDP and receive queues.

use evpulse_ebpf::{NicSurvey, other_xdp_users};
use evpulse_engine::Nic;

use super::installation::Installation;
use super::report::SEE_LOG;
use super::report::{Check, Level, Report};
use crate::cli::output::counted;
use evpulse_engine::Receive;
use evpulse_engine::XdpMode;
use evpulse_engine::dataplane::NicState;

const OTHER_MODES: &str = "set dataplane.xdp_mode = \"off\" to take replies at the monitor port, \
                           or \"generic\", which slows the uplink";
const GENERIC: &str = "use dataplane.xdp_mode = \"auto\" unless this is a lab";

pub fn examine(installation: &Installation, nics: &[Nic], report: &mut Report) {
    if installation.xdp_mode() == XdpMode::Off {
        return report.ok(Check::Xdp, "off: replies are taken at the monitor port");
    }
    for nic in nics {
        let mut live = installation.status.iter().flat_map(|status| &status.nics);
        let live = live.find(|live| live.name == nic.name);
        // Without the config, a NIC that the daemon leaves alone is one that it is meant to.
        if live.is_none() && installation.config.is_none() {
            continue;
        }
        match NicSurvey::of(nic.index) {
            Ok(survey) => {
                xdp(installation, nic, &survey, live, report);
                queues(nic, &survey, live, report);
            }
            Err(error) => {
                let message = format!("cannot look at {}: {error}", nic.name);
                report.add(Check::Xdp, Level::Skipped, message, "try again");
            }
        }
    }
}

fn xdp(
    installation: &Installation,
    nic: &Nic,
    survey: &NicSurvey,
    live: Option<&NicState>,
    report: &mut Report,
) {
    let driver = survey.driver.as_deref().unwrap_or("unknown driver");
    let about = |what: &str| format!("{} ({driver}): {what}", nic.name);
    let mut add = |level, what: &str, remedy: &str| match level {
        Level::Ok => report.ok(Check::Xdp, about(what)),
        _ => report.add(Check::Xdp, level, about(what), remedy),
    };
    let (lost, slow) = (
        installation.without_xdp(),
        "generic XDP slows all its traffic",
    );
    let attached = live.is_some_and(|live| live.queues > 0);
    if let Some((id, name)) = &survey.program
        && !attached
        && name.as_deref() != Some("evpulse")
    {
        let name = name.as_deref().unwrap_or("of unknown name");
        let what =
            format!("it runs the XDP program {name} (id {id}), which evpulse never replaces");
        let remedy = "have its owner detach it, or set dataplane.xdp_mode = \"off\"";
        return add(lost, &what, remedy);
    }
    let config = installation.config.as_ref();
    let zero_copy = config.is_some_and(|config| config.host.dataplane.zero_copy);
    let receive = live.map(|live| live.receive);
    let generic =
        installation.xdp_mode() == XdpMode::Generic || receive == Some(Receive::XdpGeneric);
    match (survey.features, live.and_then(|it| it.problem.as_ref())) {
        (Some(has), _) if !has.native && !generic && !attached => {
            add(lost, "the driver has no native XDP", OTHER_MODES);
        }
        (Some(has), _) if zero_copy && !has.zero_copy => {
            let remedy = "set dataplane.zero_copy = false";
            add(lost, "the driver has no zero-copy AF_XDP", remedy);
        }
        (_, Some(problem)) => add(lost, problem, SEE_LOG),
        _ if generic => add(Level::Warning, slow, GENERIC),
        _ if attached => add(Level::Ok, "the filter runs in native mode", ""),
        _ if survey.program.is_some() => add(Level::Ok, "an evpulse has left its filter", ""),
        (Some(_), _) => add(Level::Ok, "native XDP is there, and free", ""),
        (None, _) => {
            let what = "a kernel before 6.3 does not say whether the driver has native XDP";
            add(Level::Skipped, what, "start evpulse, and run doctor again");
        }
    }
}

fn queues(nic: &Nic, survey: &NicSurvey, live: Option<&NicState>, report: &mut Report) {
    let queues = format!(
        "{}: {}",
        nic.name,
        counted(survey.queues as usize, "receive queue")
    );
    match live.map_or(0, |live| live.queues) {
        0 => match other_xdp_users().join(", ").as_str() {
            "" => report.ok(Check::Queues, queues),
            users => {
                let message = format!("{queues}, which {users} may hold by AF_XDP");
                let remedy = "if it uses this NIC, stop it, or set dataplane.xdp_mode = \"off\"";
                report.add(Check::Queues, Level::Warning, message, remedy);
            }
        },
        bound if bound >= survey.queues => report.ok(Check::Queues, queues + ", all bound"),
        bound => {
            let message = format!("{queues}, but sockets on only {bound}");
            let remedy = format!(
                "evpulse binds a queue once a reply arrives on it; \
                 if this lasts, run `ethtool -L {} combined {bound}`",
                nic.name
            );
            report.add(Check::Queues, Level::Warning, message, &remedy);
        }
    }
}
