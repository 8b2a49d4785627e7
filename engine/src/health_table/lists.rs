//! One verdict for a backend from its monitors, of which it has one for each of its pool's checks.

use std::time::Duration;

use crate::{Check, Reason, State};

/// How little a check's verdict says about its backend. The lowest one decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    /// A dead host fails every check. That of its port or address says so, while an application's
    /// last answer may be an hour old.
    Unreachable,
    Down,
    /// It must end a wait for any other check.
    Expired,
    /// With this `max_age`, which limits the wait.
    Awaited(Duration),
    Up,
}

/// The index of the check whose reason is the backend's. Among equals it is the first.
pub(super) fn deciding_check(checks: &[Check], reasons: impl Iterator<Item = Reason>) -> usize {
    let precedence = |(check, reason): (&Check, Reason)| match reason.state() {
        State::Down if check.kind.data().is_none() => Precedence::Unreachable,
        State::Down => Precedence::Down,
        State::Unknown if reason == Reason::Stale => Precedence::Expired,
        State::Unknown => Precedence::Awaited(check.max_age),
        State::Up => Precedence::Up,
    };
    let ranked = checks.iter().zip(reasons).map(precedence).zip(0..);
    ranked.min().map_or(0, |(_, index)| index)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CheckType;
    use crate::Reason::{Ok, Pending, Stale, Status, Timeout};

    #[test]
    fn down_goes_before_unknown_and_a_dead_port_before_its_application() {
        let http = Check::new(CheckType::Http.into(), Duration::from_secs(60));
        let checks = [http.clone(), Check::default(), http];
        let cases = [
            ([Ok, Ok, Ok], 0),
            ([Ok, Ok, Pending], 2),
            ([Pending, Pending, Ok], 1),
            ([Pending, Pending, Stale], 2),
            ([Stale, Pending, Status], 2),
            ([Status, Ok, Timeout], 0),
            ([Status, Timeout, Status], 1),
        ];
        for (reasons, wanted) in cases {
            let deciding = deciding_check(&checks, reasons.into_iter());
            assert_eq!(deciding, wanted, "{reasons:?}");
        }
    }
}
