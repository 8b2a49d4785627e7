//! The link of `explain` that says what one check has found.

use evpulse_engine::health_table::{BackendView, CertificateView};
use evpulse_engine::{
    Application, Check, CheckKind, DataCheck, Detail, IcmpCause, Protocol, Reason, State,
};

use super::explain::{Finding, Target, probed};
use super::{detail, remedy, route};
use crate::schema::{StepTimes, Verdict};

pub(super) fn probes(it: &Target<'_>, check: &Check) -> Finding {
    let view = it.view;
    let Some(at) = view.checked_at else {
        return match view.reason {
            Reason::NoRoute | Reason::SourceNotReady => (Verdict::Unused, "none is sent".into()),
            _ => (Verdict::Broken, "none has completed yet".into()),
        };
    };
    let failures = view.failures;
    let last = last_result(view, check, probed(it, check).port());
    let streak = match (view.reason, failures) {
        (Reason::Stale, _) => "; that has expired, by a fault of this host".to_owned(),
        (Reason::Ok, 0) => String::new(),
        (_, 0) => format!("; it takes {} successes in a row", check.rise),
        (_, u8::MAX) => format!("; {failures} or more failures in a row"),
        (reason, _) if reason.state() == State::Down => format!("; {failures} failed in a row"),
        _ => format!("; {failures} failed in a row, of {} to go down", check.fall),
    };
    let loss = view.loss.filter(|&loss| loss > 0.0 && failures == 0);
    let notes = [
        view.steps.map(|it| StepTimes::from(it).to_string()),
        view.certificate.map(certificate),
        loss.map(|loss| format!("{:.1}% of recent probes were lost", 100.0 * loss)),
        routed_advice(it).or_else(|| advice(view, check).map(str::to_owned)),
    ];
    let notes: String = notes.iter().flatten().map(|it| format!("; {it}")).collect();
    let (checks, ago) = (view.checks, it.ago(at));
    it.fault(format!("{checks} done; {ago} {last}{streak}{notes}"))
}

fn is_over_udp(check: &Check) -> bool {
    match &check.kind {
        CheckKind::Udp { .. } => true,
        CheckKind::Data(check) => check.transport == Protocol::Udp,
        CheckKind::Tcp | CheckKind::Icmp => false,
    }
}

/// A closed UDP port is the one cause of an ICMP error that is not a firewall's or a router's.
fn is_closed_port(view: &BackendView, check: &Check) -> bool {
    is_over_udp(check) && view.detail == Some(Detail::Icmp(IcmpCause::PortUnreachable))
}

fn last_result(view: &BackendView, check: &Check, port: u16) -> String {
    let (failures, timeout) = (view.failures, check.timeout);
    match (&check.kind, failures, view.rtt_us) {
        (CheckKind::Data(data), 0, _) => format!("{} on port {port} passed", request(data)),
        (CheckKind::Data(data), ..) if let Some(failure) = view.failure => {
            let failure = detail::failure_words(failure, check);
            format!("{} on port {port} failed: {failure}", request(data))
        }
        (_, 1.., _) if is_closed_port(view, check) => {
            format!("UDP port {port} was unreachable, so nothing listens there")
        }
        (_, 1.., _) if let Some(error) = view.detail => {
            format!("it was refused with {}", detail::words(error))
        }
        (CheckKind::Tcp, 0, Some(rtt)) => format!("port {port} answered in {rtt} us"),
        (CheckKind::Tcp, 0, None) => format!("port {port} passed"),
        (CheckKind::Tcp | CheckKind::Data(_), _, Some(_)) => {
            format!("port {port} refused, so nothing listens there")
        }
        (CheckKind::Tcp | CheckKind::Data(_), _, None) => {
            format!("port {port} did not answer in {timeout:?}")
        }
        (CheckKind::Udp { .. }, 0, Some(rtt)) => {
            format!("UDP port {port} did not refuse, and its host answered an echo in {rtt} us")
        }
        (CheckKind::Udp { .. }, 0, None) => format!("UDP port {port} did not refuse"),
        (CheckKind::Udp { .. }, _, Some(_)) => format!("UDP port {port} was refused"),
        (CheckKind::Icmp, _, Some(rtt)) => format!("it answered an echo in {rtt} us"),
        (CheckKind::Udp { .. } | CheckKind::Icmp, _, None) => {
            format!("it answered no echo in {timeout:?}")
        }
    }
}

/// What the check asks. A query string is left out, since it may hold a password.
pub(super) fn request(check: &DataCheck) -> String {
    match &check.application {
        Application::Http(http) => {
            let path = http.path.split('?').next().unwrap_or_default();
            format!("{} {}", http.method, detail::quoted(path))
        }
        Application::Grpc(grpc) if grpc.service.is_empty() => "the gRPC health call".into(),
        Application::Grpc(grpc) => {
            format!("the gRPC health call for {}", detail::quoted(&grpc.service))
        }
        Application::Handshake => "the TLS handshake".into(),
        Application::Expect(_) => "the exchange".into(),
        Application::Dns(dns) => {
            format!("the query for {} {}", dns.record, detail::quoted(&dns.name))
        }
    }
}

fn certificate(certificate: CertificateView) -> String {
    let trust = match certificate.is_verified {
        true => "verified",
        false => "unverified",
    };
    match certificate.expires.map(detail::date) {
        Some(date) => format!("its certificate is {trust}, and valid until {date}"),
        None => format!("its certificate is {trust}"),
    }
}

fn routed_advice(it: &Target<'_>) -> Option<String> {
    let view = it.view;
    let is_silent = view.reason == Reason::Timeout && view.failures > 0 && view.failure.is_none();
    is_silent.then(|| route::silence_causes(it))?
}

fn advice(view: &BackendView, check: &Check) -> Option<&'static str> {
    let error = view.detail.filter(|_| !is_closed_port(view, check));
    Some(match (view.failure, error, view.reason, &check.kind) {
        _ if view.failures == 0 => return None,
        (Some(failure), ..) => remedy::remedy(failure),
        (_, Some(error), ..) => detail::remedy(error),
        (.., Reason::Timeout, CheckKind::Udp { .. }) => {
            "if its firewall drops echo requests, let them in or set echo = false in the check"
        }
        (.., Reason::Timeout, _) => "look at its firewall, and at its host's route to the source",
        _ => return None,
    })
}
