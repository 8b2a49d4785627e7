//! The rules that choose a new connection's backend.
//!
//! Before Linux 6.17, a lookup that races with a commit can miss both the old element and the new. In
//! any version, a commit can fall between two lookups. So whatever is rewritten in service is looked
//! up twice.

use evpulse_engine::Balance;

use super::{RuleExpressions, Rules};
use crate::nftables::sets::{Group, Part, SetId, Tier};
use crate::nftables::shape::{Feature, Shape};
use crate::nftables::slots::{first_at, tree_offset};

/// A draw misses with a chance of at most a half. After this many, it is made within the left half
/// of the slots, which is full. So weights are off for at most 1 connection in 64.
const DRAWS: u32 = 6;

/// Every host and every release must hash a client alike. Given none, the kernel would draw one.
const CLIENT_SEED: u32 = 0x6576_7075;

impl Rules {
    pub(super) fn balance(&mut self, group: Group, shape: &Shape) {
        let (key, choose) = (RuleExpressions::of(group).key, group.name("choose"));
        let frontends = self.declare(SetId::Of(group, Part::Frontends), &key);
        let jump = format!("{key} @{frontends} jump {}", self.copy.name(&choose));
        for _ in 0..2 {
            self.rule("balance", jump.clone());
        }
        if shape.has(group, Feature::Announced) {
            self.pass_connections_under_way(group, &choose);
        }
        let [serving, remaining, fallback] = Tier::ALL.map(|it| self.look_up(group, it, shape));
        let [if_serving, if_remaining] = Tier::LEASED.map(|tier| {
            let leases = SetId::Of(group, Part::Leases(tier));
            let leases = self.declare(leases, &format!("{key}; flags timeout"));
            format!("{key} @{leases}")
        });
        let [serve, serve_remaining] = [(if_serving, serving), (if_remaining, remaining)]
            .map(|(is_leased, chain)| format!("{is_leased} goto {chain}"));
        // A commit may move the lease from `remaining` back to `serving` meanwhile.
        for rule in [&serve, &serve, &serve_remaining, &serve_remaining, &serve] {
            self.rule(&choose, rule.clone());
        }
        self.rule(&choose, format!("goto {fallback}"));
    }

    /// The map of a tier's slots and the chain that looks in it, whose name it gives.
    ///
    /// A frontend has slots in only one tree, and misses in the others. A hash is looked up after
    /// the first draw, which serves most other connections, and again after the last.
    fn look_up(&mut self, group: Group, tier: Tier, shape: &Shape) -> String {
        let RuleExpressions {
            ip,
            destination,
            key,
            ..
        } = RuleExpressions::of(group);
        let id = SetId::Of(group, Part::Slots(tier));
        let map = self.declare(id, &format!("{key} . numgen random mod 1 : {destination}"));
        let draw = |draw| (0..=shape.depths[&group]).map(move |depth| drawn_slot(draw, depth));
        let hash = || (shape.buckets(group)).map(|(by, depth)| hashed_slot(group, by, depth));
        let later_draws = (1..DRAWS + 2).flat_map(draw);
        for slot in draw(0).chain(hash()).chain(later_draws).chain(hash()) {
            self.rule(
                &id.name(),
                format!("dnat {ip} to {key} . {slot} map @{map}"),
            );
        }
        let otherwise = match tier {
            // A hash has only the slots here that differ, and a commit may have emptied it meanwhile.
            Tier::Remaining => {
                format!(
                    "goto {}",
                    self.set(SetId::Of(group, Part::Slots(Tier::Serving)))
                )
            }
            // With no backend, the guard decides. No other copy may serve it instead.
            Tier::Serving | Tier::Fallback => "accept".into(),
        };
        self.rule(&id.name(), otherwise);
        map
    }
}

/// A draw must use one random number for all its lookups, so it hashes the connection's id.
/// `jhash` scales a hash down to its modulus, which for `2^d` leaves its first `d` bits.
fn drawn_slot(draw: u32, depth: u32) -> String {
    let bits = depth.saturating_sub((draw >= DRAWS).into());
    let (modulus, first) = (1_u32 << bits, first_at(depth));
    match bits {
        0 => format!("numgen random mod 1 offset {first}"),
        _ => format!("jhash ct id mod {modulus} seed {draw} offset {first}"),
    }
}

fn hashed_slot(group: Group, balance: Balance, depth: u32) -> String {
    let RuleExpressions { ip, protocol, .. } = RuleExpressions::of(group);
    let client = match balance {
        Balance::SourceIpPort => format!("{ip} saddr . {protocol} sport"),
        _ => format!("{ip} saddr"),
    };
    let (modulus, first) = (1_u32 << depth, tree_offset(balance) + first_at(depth));
    format!("jhash {client} mod {modulus} seed {CLIENT_SEED} offset {first}")
}
