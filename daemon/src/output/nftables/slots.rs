//! Turns weighted backends into slots numbered from 0, from which the kernel draws evenly.

use std::collections::HashMap;
use std::net::SocketAddr;

use evpulse_engine::Family;
use evpulse_engine::selection::Target;

/// Weights are exact while they fit in this many slots, and scaled down beyond it.
fn budget(backends: usize) -> usize {
    (16 * backends).max(1024)
}

/// The weights in lowest terms.
fn reduced(weights: impl Iterator<Item = u16> + Clone) -> Vec<usize> {
    let divisor = weights.clone().fold(0, gcd).max(1);
    weights.map(|weight| (weight / divisor).into()).collect()
}

fn gcd(a: u16, b: u16) -> u16 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The most slots that any selection from backends of these weights takes.
pub fn most(weights: impl Iterator<Item = u16> + Clone) -> usize {
    let weights = reduced(weights);
    budget(weights.len()).min(weights.iter().sum())
}

/// How many slots each weight gets. None but a weight of 0 is left without.
fn shares(weights: impl Iterator<Item = u16> + Clone) -> Vec<usize> {
    let weights = reduced(weights);
    let scaled = |scale: usize| {
        let share = move |&weight: &usize| ((weight + scale / 2) / scale).max(weight.min(1));
        weights.iter().map(share)
    };
    // Halving keeps the scale, and so most slots, the same as backends come and go.
    let mut scale = 1;
    while scaled(scale).sum::<usize>() > budget(weights.len()) {
        scale *= 2;
    }
    scaled(scale).collect()
}

/// The backend in each slot. As many as can be stay where `old` has them, so that one backend
/// leaving a pool of thousands changes two elements.
pub fn arrange(old: &[SocketAddr], targets: &[Target], family: Family) -> Vec<SocketAddr> {
    let targets = (targets.iter()).filter(|target| Family::of(target.address.ip()) == family);
    let shares = shares(targets.clone().map(|target| target.weight));
    let mut owed = HashMap::<SocketAddr, usize>::with_capacity(shares.len());
    for (target, share) in targets.clone().zip(&shares) {
        *owed.entry(target.address).or_default() += share;
    }
    let mut pay = |address: &SocketAddr| match owed.get_mut(address) {
        Some(count @ 1..) => {
            *count -= 1;
            true
        }
        _ => false,
    };
    let kept: Vec<_> = (0..shares.iter().sum())
        .map(|slot| old.get(slot).copied().filter(&mut pay))
        .collect();
    let mut unplaced = targets.flat_map(|target| {
        let count = owed.remove(&target.address).unwrap_or(0);
        std::iter::repeat_n(target.address, count)
    });
    (kept.into_iter())
        .filter_map(|slot| slot.or_else(|| unplaced.next()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn targets(weights: impl IntoIterator<Item = u16>) -> Vec<Target> {
        let target = |(weight, port)| Target {
            address: SocketAddr::from(([198, 18, 0, 1], port)),
            weight,
        };
        weights.into_iter().zip(1..).map(target).collect()
    }

    #[test]
    fn weights_are_exact_in_lowest_terms() {
        assert_eq!(shares([100, 300, 0, 200].into_iter()), [1, 3, 0, 2]);
        assert_eq!(shares([1, 1000].into_iter()), [1, 1000]);
    }

    #[test]
    fn huge_weights_are_scaled_and_no_backend_is_lost() {
        assert_eq!(shares([65535, 32768, 1].into_iter()), [512, 256, 1]);
    }

    #[test]
    fn one_backend_leaving_thousands_changes_one_slot_and_drops_the_last() {
        let mut targets = targets([1; 4096]);
        let before = arrange(&[], &targets, Family::V4);
        targets.remove(7);
        let after = arrange(&before, &targets, Family::V4);
        assert_eq!(after.len(), 4095);
        assert_eq!(before.iter().zip(&after).filter(|(a, b)| a != b).count(), 1);
    }

    #[test]
    fn any_run_of_selections_keeps_each_share_and_stays_within_the_bound() {
        let mut random = fastrand::Rng::with_seed(1);
        for heaviest in [1, 5, 256, u16::MAX] {
            let all = targets((0..40).map(|_| random.u16(0..=heaviest)));
            let mut slots = Vec::new();
            for _ in 0..50 {
                let chosen: Vec<_> = all.iter().copied().filter(|_| random.bool()).collect();
                slots = arrange(&slots, &chosen, Family::V4);
                let shares = shares(chosen.iter().map(|target| target.weight));
                assert_eq!(slots.len(), shares.iter().sum::<usize>());
                assert!(slots.len() <= most(all.iter().map(|target| target.weight)));
                for (target, share) in chosen.iter().zip(shares) {
                    let held = slots.iter().filter(|slot| **slot == target.address);
                    assert_eq!(held.count(), share);
                }
            }
        }
    }
}
