//! From votes to a verdict.

use crate::{Reason, State};

/// What more than half of the `observers` say, with the commonest of their reasons; `None` is no quorum.
/// An observer with no vote counts against both sides.
pub fn verdict(votes: impl Iterator<Item = Reason> + Clone, observers: usize) -> Option<Reason> {
    [State::Up, State::Down].into_iter().find_map(|state| {
        let side = votes.clone().filter(move |vote| vote.state() == state);
        let support = |reason: &Reason| side.clone().filter(|it| it == reason).count();
        let won = side.clone().count() * 2 > observers;
        side.clone().filter(|_| won).max_by_key(support)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use Reason::{Ok, Pending, Refused, Stale, Timeout};

    #[test]
    fn a_verdict_takes_more_than_half_of_the_observers() {
        let cases: [(&[Reason], usize, Option<Reason>); 12] = [
            (&[], 0, None),
            (&[Ok], 1, Some(Ok)),
            (&[Timeout], 1, Some(Timeout)),
            (&[Ok, Ok], 2, Some(Ok)),
            (&[Ok, Timeout], 2, None),
            (&[Ok], 2, None),
            (&[Ok, Timeout, Ok], 3, Some(Ok)),
            (&[Refused, Refused, Timeout], 3, Some(Refused)),
            (&[Refused, Ok, Timeout], 3, Some(Timeout)),
            (&[Ok, Timeout, Pending], 3, None),
            (&[Stale, Stale, Stale], 3, None),
            (&[Timeout], 3, None),
        ];
        for (votes, observers, expected) in cases {
            assert_eq!(
                verdict(votes.iter().copied(), observers),
                expected,
                "{votes:?}"
            );
        }
    }
}
