//! The checks of each NIC that faces the fabric: XDP and receive queues.

use evpulse_ebpf::{NicSurvey, REMEDY, other_xdp_users};
use evpulse_engine::Nic;

use super::installation::Installation;
use super::report::{Check, Level, Report};
use crate::cli::output::counted;
use evpulse_engine::Receive;
use evpulse_engine::XdpMode;
use evpulse_engine::dataplane::NicState;

const OTHER_MODES: &str = "set dataplane.xdp_mode = \"off\" to take replies at the monitor port, \
                           or \"generic\", which slows the uplink";
const XDP_OFF: &str = "set dataplane.xdp_mode = \"off\" to take replies at the monitor port";
const MEND_OR_OFF: &str = "remove that cause, and evpulse takes the NIC within 30 s; \
                           or set dataplane.xdp_mode = \"off\"";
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
                if xdp(installation, &survey, live, report) {
                    side_effects(installation, nic, &survey, nics.len() == 1, report);
                }
                queues(nic, &survey, live, report);
            }
            Err(error) => {
                let message = format!("cannot look at {}: {error}", nic.name);
                report.add(Check::Xdp, Level::Skipped, message, "try again");
            }
        }
    }
}

fn wants_zero_copy(installation: &Installation) -> bool {
    (installation.config.as_ref()).is_some_and(|config| config.host.dataplane.zero_copy)
}

fn about(survey: &NicSurvey, what: &str) -> String {
    let driver = survey.driver.as_deref().unwrap_or("unknown driver");
    format!("{} ({driver}): {what}", survey.name)
}

/// Says whether the NIC has the filter in its driver, or may get it.
fn xdp(
    installation: &Installation,
    survey: &NicSurvey,
    live: Option<&NicState>,
    report: &mut Report,
) -> bool {
    let mut add = |level, what: &str, remedy: &str| {
        match level {
            Level::Ok => report.ok(Check::Xdp, about(survey, what)),
            _ => report.add(Check::Xdp, level, about(survey, what), remedy),
        }
        matches!(level, Level::Ok | Level::Skipped)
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
    let zero_copy = wants_zero_copy(installation);
    let receive = live.map(|live| live.receive);
    let generic =
        installation.xdp_mode() == XdpMode::Generic || receive == Some(Receive::XdpGeneric);
    // This comes first, since some drivers deny having XDP while their settings rule it out.
    if let Some(problem) = live.and_then(|it| it.problem.as_deref()) {
        let (what, remedy) = problem.split_once(REMEDY).unwrap_or((problem, MEND_OR_OFF));
        return add(lost, what, remedy);
    }
    if let Some(obstacle) = survey.attach_obstacle().filter(|_| !generic && !attached) {
        let what = format!("the driver refuses the filter, because {}", obstacle.cause);
        return add(lost, &what, &obstacle.remedy);
    }
    match survey.features {
        Some(has) if !has.native && !generic && !attached => {
            add(lost, "the driver has no native XDP", OTHER_MODES)
        }
        Some(has) if zero_copy && !has.zero_copy => {
            let remedy = "set dataplane.zero_copy = false";
            add(lost, "the driver has no zero-copy AF_XDP", remedy)
        }
        _ if zero_copy && let Some(obstacle) = survey.zero_copy_obstacle() => {
            let what = format!("the driver refuses the sockets, because {}", obstacle.cause);
            add(lost, &what, &obstacle.remedy)
        }
        _ if generic => add(Level::Warning, slow, GENERIC),
        _ if attached => add(Level::Ok, "the filter runs in native mode", ""),
        _ if survey.program.is_some() => add(Level::Ok, "an evpulse has left its filter", ""),
        Some(_) => add(Level::Ok, "native XDP is there, and free", ""),
        None => {
            let what = "a kernel before 6.3 does not say whether the driver has native XDP";
            add(Level::Skipped, what, "start evpulse, and run doctor again")
        }
    }
}

/// What native XDP does to the NIC's other traffic.
fn side_effects(
    installation: &Installation,
    nic: &Nic,
    survey: &NicSurvey,
    is_only_uplink: bool,
    report: &mut Report,
) {
    let offloads = survey.offloads_lost_to_xdp();
    if !offloads.is_empty() {
        let what = format!(
            "the driver turns off these offloads for all traffic while the filter is attached: {}",
            offloads.join(", ")
        );
        let remedy = format!("if that costs too much CPU, {XDP_OFF}");
        report.add(Check::Xdp, Level::Warning, about(survey, &what), &remedy);
    }
    let (restarts, drops) = match survey.restarts_for_xdp() {
        _ if nic.software => return,
        Some(false) => return,
        Some(true) => ("restarts", "will"),
        None => ("may restart", "may"),
    };
    let when = match survey.program {
        None => "attached",
        Some(_) => "removed",
    };
    let mut what = format!("the driver {restarts} the NIC when the filter is {when}");
    let zero_copy = wants_zero_copy(installation);
    if zero_copy {
        what += ", and its queues for zero-copy at every start and stop of evpulse";
    }
    if !is_only_uplink {
        let what = format!("{what}; evpulse changes one uplink at a time");
        report.ok(Check::Xdp, about(survey, &what));
    } else if zero_copy {
        let what = format!("{what}, so this host's only uplink may drop each time");
        let remedy =
            "set dataplane.zero_copy = false, so that a pinned filter spares it on restarts";
        report.add(Check::Xdp, Level::Warning, about(survey, &what), remedy);
    } else if survey.program.is_some() {
        let what = format!("{what}, so this host's only uplink {drops} drop once then");
        report.ok(Check::Xdp, about(survey, &what));
    } else {
        let what = format!("{what}, so this host's only uplink {drops} drop once");
        let remedy =
            format!("start evpulse when a few seconds without a link do no harm, or {XDP_OFF}");
        report.add(Check::Xdp, Level::Warning, about(survey, &what), &remedy);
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
