//! Random writes, drains, failures, restarts and holds of the kernel's lock, with the rules of
//! traffic checked at every step.

use std::collections::BTreeMap;

use evpulse_engine::output::Audience;
use evpulse_engine::{Check, ConfigChange, Pool, Time};

use super::host::*;
use crate::network::Listener;
use crate::world::ms;

const BACKENDS: u16 = 16;
/// These never fail, and no change concerns their pool.
const STEADY: [u16; 4] = [0, 1, 2, 3];

/// What the test has done, which is what the node must arrive at.
#[derive(Default)]
struct Truth {
    /// Each pool's backends, and the drained ones.
    pools: BTreeMap<String, (Vec<u16>, Vec<u16>)>,
    failed_since: BTreeMap<u16, Time>,
}

impl Truth {
    fn check(&self, host: &Host) {
        assert_eq!(host.served("steady"), STEADY);
        for (name, (listed, drained)) in &self.pools {
            for number in host.served(name) {
                assert!(
                    listed.contains(&number) && !drained.contains(&number),
                    "{name} serves {number}"
                );
                // A result lasts for max_age, and so does the wait of a backend whose check has changed.
                let failed_for = self
                    .failed_since
                    .get(&number)
                    .map(|&it| host.now().since(it));
                assert!(
                    failed_for < Some(2 * Check::default().max_age),
                    "{name} serves the dead {number}"
                );
            }
        }
    }

    fn disturb(&mut self, host: &mut Host, random: &mut fastrand::Rng) {
        let name = format!("p{}", random.u8(..4));
        let (number, action) = (random.u16(STEADY.len() as u16..BACKENDS), random.u8(..10));
        let some = Vec::from_iter((0..BACKENDS).filter(|_| random.u8(..3) == 0));
        match action {
            0..=2 => {
                let checks = vec![Check {
                    fall: random.u8(2..4),
                    ..Check::default()
                }];
                let mut new = Pool {
                    checks,
                    ..pool(&name, some.clone())
                };
                new.backends
                    .iter_mut()
                    .for_each(|it| it.weight = random.u16(1..4));
                self.pools.entry(name).or_default().0 = some;
                host.configure([put(new)]);
            }
            3 => {
                self.pools.remove(&name);
                host.configure([drain(&name, []), ConfigChange::RemovePool(name.into())]);
            }
            4 => {
                if let Some((_, drained)) = self.pools.get_mut(&name) {
                    host.configure([drain(&name, some.clone())]);
                    *drained = some;
                }
            }
            5 | 6 => {
                let (listener, routed) = [
                    (Listener::Closed, true),
                    (Listener::Silent, true),
                    (Listener::Open, false),
                ][random.usize(..3)];
                self.failed_since.entry(number).or_insert(host.now());
                host.change(number, |it| (it.listener, it.routed) = (listener, routed));
            }
            7 => {
                self.failed_since.remove(&number);
                host.change(number, |it| {
                    (it.listener, it.routed) = (Listener::Open, true)
                });
            }
            // A daemon cannot start while the lock is held, and one that never runs has no results.
            8 if host.kernel.locked_until <= host.now() => {
                host.restart();
                host.run_checking(seconds(2), |host| self.check(host));
            }
            8 => host.reload(|_| {}),
            _ => host.kernel.locked_until = host.now() + ms(random.u64(..10_000)),
        }
    }
}

#[test]
fn routine_work_costs_no_request_and_the_output_ends_up_right() {
    let seeds = std::env::var("SEEDS").map_or(40, |it| it.parse().expect("SEEDS is a number"));
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut host = Host::running(seed, backends(BACKENDS), [pool("steady", STEADY)]);
        let (mut truth, mut random) = (Truth::default(), fastrand::Rng::with_seed(seed));
        for _ in 0..60 {
            truth.disturb(&mut host, &mut random);
            host.run_checking(ms(random.u64(1..2000)), |host| truth.check(host));
            // What the updates have added up to is what a new output would be given.
            let whole = host.node.pool_states(Audience::Local, host.now());
            assert_eq!(whole.len(), host.local.len());
            whole
                .iter()
                .for_each(|state| assert_eq!(*state, host.local[&state.pool.name]));
        }
        host.run_checking(seconds(20), |host| truth.check(host));
        for (name, (listed, drained)) in &truth.pools {
            let healthy = listed
                .iter()
                .filter(|it| !drained.contains(it) && !truth.failed_since.contains_key(it));
            assert_eq!(
                host.served(name),
                Vec::from_iter(healthy.copied()),
                "{name}"
            );
        }
    }
}
