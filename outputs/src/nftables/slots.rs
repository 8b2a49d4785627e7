//! Turns weighted backends into slots, from which the kernel draws.
//!
//! The slots are the nodes of a binary tree, numbered level by level from 0. A slot at depth `d`
//! has one chance in `2^d`, and a backend gets a slot for each bit that is set in its weight. So a
//! weight of 100 takes three elements, not a hundred. A draw takes one random number, and looks up
//! its first 0, 1, 2, ... bits until it finds a slot. Slots are packed from the left and fill at
//! least half of the tree, so a draw that finds none is repeated, at last within the left half.
//!
//! A pool with affinity has a slot for each bucket of its consistent hash instead. Those fill a tree
//! with numbers of its own, in which the kernel looks up the first bits of the client's hash.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::Balance;
use evpulse_engine::selection::{Targets, buckets};

/// Weights are exact while, in lowest terms, they add up to at most 2 to this power.
pub const MAX_DEPTH: u32 = 24;

/// The number of the leftmost slot at `depth`.
pub const fn first_at(depth: u32) -> u32 {
    (1 << depth) - 1
}

/// What is added to the numbers of the slots in the tree of each way to balance.
pub const fn tree_offset(balance: Balance) -> u32 {
    match balance {
        Balance::Random => 0,
        Balance::SourceIp => 100_000_000,
        Balance::SourceIpPort => 200_000_000,
    }
}

/// How a frontend's slots are arranged.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Arrangement {
    pub balance: Balance,
    /// The deepest tree that the rules can look in.
    pub max_depth: u32,
}

fn gcd(a: u16, b: u16) -> u16 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The weights in lowest terms.
fn reduced(weights: impl Iterator<Item = u16> + Clone) -> impl Iterator<Item = u32> + Clone {
    let divisor = weights.clone().fold(0, gcd).max(1);
    weights.map(move |weight| (weight / divisor).into())
}

fn depth_of(total: u64) -> u32 {
    total.next_power_of_two().ilog2()
}

/// The deepest tree that any selection from backends of these weights needs.
pub fn needed_depth(weights: impl Iterator<Item = u16> + Clone) -> u32 {
    depth_of(reduced(weights).map(u64::from).sum()).min(MAX_DEPTH)
}

/// The weights, halved until they fit a tree of `max_depth`. None but a weight of 0 ends as 0,
/// unless there are more backends than the tree has leaves.
fn shares(targets: &Targets, max_depth: u32) -> Vec<u32> {
    let weights = targets.iter().take(1 << max_depth).map(|it| it.weight);
    let mut shares: Vec<_> = reduced(weights).collect();
    while depth_of(shares.iter().copied().map(u64::from).sum()) > max_depth {
        shares
            .iter_mut()
            .for_each(|share| *share = share.div_ceil(2));
    }
    shares
}

/// One list of backends in the kernel. Clones share their memory.
#[derive(Clone, Default)]
pub struct Slots {
    targets: Targets,
    /// Each slot's number and the index of its target, by number.
    slots: Arc<[(u32, u32)]>,
    /// Of a tree that is drawn from at random.
    depth: u32,
    arrangement: Arrangement,
}

impl Slots {
    pub fn holds(&self, targets: &Targets, arrangement: Arrangement) -> bool {
        self.targets == *targets && self.arrangement == arrangement
    }

    /// Takes `targets`, which it [holds](Self::holds), so that the pool of its own list can be freed.
    pub fn share(&mut self, targets: &Targets) {
        self.targets = targets.clone();
    }

    /// The slots of a consistent hash. One backend needs none, and takes the slot that is always drawn.
    pub fn hashed(targets: &Targets, arrangement: Arrangement) -> Self {
        if targets.len() < 2 {
            let alone = Self::default().rearranged(targets, 0);
            return Self {
                arrangement,
                ..alone
            };
        }
        let offset = tree_offset(arrangement.balance);
        let buckets = buckets::assign(&targets.to_vec(), arrangement.max_depth).into_iter();
        let slots = buckets.map(|it| (offset + first_at(it.depth) + it.index, it.target));
        Self {
            targets: targets.clone(),
            slots: slots.collect(),
            depth: 0,
            arrangement,
        }
    }

    /// Only the slots that `other` lacks, or gives to another backend.
    pub fn differing_from(&self, other: &Self) -> Self {
        let slots = self.slots.iter().copied().filter(|&(slot, index)| {
            other.get(slot) != Some(self.targets.get(index as usize).address)
        });
        Self {
            slots: slots.collect(),
            ..self.clone()
        }
    }

    /// By number.
    pub fn iter(&self) -> impl Iterator<Item = (u32, SocketAddr)> {
        (self.slots.iter()).map(|&(slot, index)| (slot, self.targets.get(index as usize).address))
    }

    pub fn get(&self, slot: u32) -> Option<SocketAddr> {
        let found = self.slots.binary_search_by_key(&slot, |it| it.0).ok()?;
        Some(self.targets.get(self.slots[found].1 as usize).address)
    }

    /// The slots for `targets`. As many backends as can stay where they are, so that one leaving a
    /// pool of thousands changes two elements.
    pub fn rearranged(&self, targets: &Targets, max_depth: u32) -> Self {
        let shares = shares(targets, max_depth);
        let total: u64 = shares.iter().copied().map(u64::from).sum();
        // A tree that is just half full stays, or one backend that flaps would move all others.
        let depth = match total * 2 == 1 << self.depth {
            true => self.depth,
            false => depth_of(total),
        };
        let (mut slots, mut filled) = (Vec::new(), 0);
        let bits = shares.iter().fold(0, |bits, share| bits | share);
        for bit in (0..u32::BITS).rev().filter(|bit| bits >> bit & 1 == 1) {
            let members = (0..)
                .zip(&shares)
                .filter(|(_, share)| *share >> bit & 1 == 1);
            let members: Vec<u32> = members.map(|(index, _)| index).collect();
            let first = first_at(depth - bit) + (filled >> bit);
            filled += (members.len() as u32) << bit;
            slots.extend((first..).zip(self.keeping_places(first, members, targets)));
        }
        Self {
            targets: targets.clone(),
            slots: slots.into(),
            depth,
            arrangement: Arrangement {
                balance: Balance::Random,
                max_depth,
            },
        }
    }

    /// Orders `members` for the slots from `first` on, with each where it is now if that is among them.
    fn keeping_places(&self, first: u32, members: Vec<u32>, targets: &Targets) -> Vec<u32> {
        if self.slots.is_empty() {
            return members;
        }
        let address = |index: u32| targets.get(index as usize).address;
        let mut unplaced: HashMap<_, _> = members.iter().map(|&it| (address(it), it)).collect();
        let kept = (first..).take(members.len());
        let kept: Vec<_> = kept.map(|slot| unplaced.remove(&self.get(slot)?)).collect();
        let mut moving = members
            .into_iter()
            .filter(|&it| unplaced.contains_key(&address(it)));
        kept.into_iter()
            .filter_map(|it| it.or_else(|| moving.next()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use evpulse_engine::selection::Target;

    use super::*;

    fn targets(weights: impl IntoIterator<Item = u16>) -> Targets {
        let target = |(weight, port)| Target {
            address: SocketAddr::from(([198, 18, 0, 1], port)),
            weight,
        };
        weights.into_iter().zip(1..).map(target).collect()
    }

    /// What a draw finds for each value of the random number's first bits.
    fn leaves(slots: &Slots) -> Vec<Option<SocketAddr>> {
        let draw = |leaf: u32| {
            let at = |depth| slots.get(first_at(depth) + (leaf >> (slots.depth - depth)));
            (0..=slots.depth).find_map(at)
        };
        (0..1 << slots.depth).map(draw).collect()
    }

    #[test]
    fn weights_are_exact_in_lowest_terms() {
        assert_eq!(shares(&targets([100, 300, 0, 200]), 10), [1, 3, 0, 2]);
        assert_eq!(shares(&targets([1, 1000]), 10), [1, 1000]);
    }

    #[test]
    fn huge_weights_are_scaled_and_no_backend_is_lost() {
        assert_eq!(shares(&targets([65535, 32768, 1]), 10), [512, 256, 1]);
    }

    #[test]
    fn a_weight_takes_an_element_for_each_of_its_bits() {
        let slots = Slots::default().rearranged(&targets([100, 100, 100, 1]), MAX_DEPTH);
        assert_eq!(slots.iter().count(), 10);
    }

    #[test]
    fn one_backend_leaving_thousands_changes_one_slot_and_drops_the_last() {
        for count in [4096, 4097] {
            let mut targets = targets(vec![1; count]).to_vec();
            let before = Slots::default().rearranged(&targets.iter().copied().collect(), MAX_DEPTH);
            targets.remove(7);
            let after = before.rearranged(&targets.into_iter().collect(), MAX_DEPTH);
            assert_eq!(after.iter().count(), count - 1);
            assert_eq!(
                before
                    .iter()
                    .zip(after.iter())
                    .filter(|(a, b)| a != b)
                    .count(),
                1
            );
        }
    }

    #[test]
    fn any_run_of_selections_keeps_each_share_and_fills_the_left_half() {
        let mut random = fastrand::Rng::with_seed(1);
        for (heaviest, max_depth) in [(1, 8), (5, 8), (256, 16), (u16::MAX, 12)] {
            let all = targets((0..40).map(|_| random.u16(0..=heaviest)));
            let mut slots = Slots::default();
            for _ in 0..50 {
                let chosen: Targets = all.iter().filter(|_| random.bool()).collect();
                slots = slots.rearranged(&chosen, max_depth);
                assert!(slots.depth <= needed_depth(all.iter().map(|it| it.weight)).min(max_depth));
                let leaves = leaves(&slots);
                assert!(leaves[..leaves.len() / 2].iter().all(Option::is_some));
                for (target, share) in chosen.iter().zip(shares(&chosen, max_depth)) {
                    let held = leaves.iter().filter(|it| **it == Some(target.address));
                    assert_eq!(held.count() as u32, share);
                }
            }
        }
    }
}
