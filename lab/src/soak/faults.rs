//! The faults of one round, and when each begins and ends.

use std::time::Duration;

use fastrand::Rng;

use crate::bench::CHECKER;
use crate::bench::backends::BACKEND_HOSTS;
use crate::plan::SPINE;

/// A fault of backends takes up to one in this many. A round has fewer such faults than that.
const MAX_FAULT_FRACTION: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Listeners close.
    Close,
    /// SYNs are dropped.
    Silence,
    /// Routes are withdrawn.
    Withdraw,
    /// Backends move this many hosts on, and stay there.
    Move(usize),
    /// A reload removes backends.
    Unlist,
    /// A reload changes the send mode.
    SendDirect,
    /// A reload that must be refused.
    BadConfig,
    /// A host loses its uplink.
    Cut(u8),
    /// The routing daemon of a host or of the spine restarts.
    RestartRouter(u8),
    /// evpulse gets SIGKILL.
    Kill,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Fault {
    pub kind: Kind,
    /// No two faults of a round share a backend.
    pub backends: Vec<usize>,
    /// Since the round began.
    pub begins: Duration,
    /// `None` lasts until the fabric has recovered from all the others, so that none can hide it.
    pub ends: Option<Duration>,
}

/// Every kind of fault, in a random order. They overlap.
pub fn schedule_round(random: &mut Rng, backends: u32, pace: Duration, kills: bool) -> Vec<Fault> {
    use Kind::*;

    let mut home = || BACKEND_HOSTS[random.usize(..BACKEND_HOSTS.len())];
    let (cut, restarted) = (home(), home());
    let mut brief = [Close, Silence, Withdraw, Move(1), Move(2)].repeat(3);
    brief.extend([Unlist, Unlist, SendDirect, BadConfig, Cut(cut)]);
    brief.push(RestartRouter(restarted));
    // These take every backend out, which leaves nothing else to be found.
    brief.push([Cut(CHECKER), RestartRouter(CHECKER), RestartRouter(SPINE)][random.usize(..3)]);
    brief.extend(kills.then_some(Kill));
    let lasting = [Close, Silence, Withdraw].map(|kind| (kind, true));
    let mut kinds: Vec<_> = brief.into_iter().map(|kind| (kind, false)).collect();
    kinds.extend(lasting);
    random.shuffle(&mut kinds);

    let mut free: Vec<_> = (0..backends as usize).collect();
    random.shuffle(&mut free);
    let most = free.len() / MAX_FAULT_FRACTION;
    let schedule = |(place, (kind, lasts)): (u32, (Kind, bool))| {
        let count = match kind {
            Close | Silence | Withdraw | Move(_) | Unlist => random.usize(1..=most),
            _ => 0,
        };
        let begins = pace * place + pace.mul_f64(random.f64());
        let longest = pace * if random.u8(..4) == 0 { 14 } else { 5 };
        Fault {
            kind,
            backends: free.split_off(free.len() - count),
            begins,
            ends: (!lasts).then(|| begins + longest.mul_f64(random.f64())),
        }
    };
    (0..).zip(kinds).map(schedule).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_decides_the_faults_and_no_backend_has_two() {
        let round =
            |seed| schedule_round(&mut Rng::with_seed(seed), 32, Duration::from_secs(1), true);
        assert_eq!(round(1), round(1));
        assert_ne!(round(1), round(2));
        let mut hit: Vec<_> = round(1).into_iter().flat_map(|it| it.backends).collect();
        let count = hit.len();
        hit.sort_unstable();
        hit.dedup();
        assert_eq!((count, hit.len()), (20, 20));
    }
}
