//! What an event does to the routes that have one prefix and metric.
//!
//! IPv4 keeps such routes in a list, and uses the first. IPv6 joins those that have a gateway into
//! one multipath route, and tells of its hops together or one by one.

use netlink_packet_core::{NLM_F_APPEND, NLM_F_EXCL, NLM_F_REPLACE};

use crate::wire::{Action, Delivery, RouteHop};

/// How sure it is that the routes are now the kernel's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Exact,
    /// The event does not fit the routes. That is to be expected only if they are newer than it.
    Unexpected,
    /// The event does not say which of several routes it means.
    Ambiguous,
}

/// A hop dies and revives without becoming another.
fn is_same_hop(one: &RouteHop, other: &RouteHop) -> bool {
    (one.device, one.gateway, one.encap) == (other.device, other.gateway, other.encap)
}

fn is_same_route(one: &Action, other: &Action) -> bool {
    let is_same_delivery = match (&one.delivery, &other.delivery) {
        (Delivery::Hops(one), Delivery::Hops(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(a, b)| is_same_hop(a, b))
        }
        (one, other) => one == other,
    };
    is_same_delivery && (one.protocol, one.source) == (other.protocol, other.source)
}

/// The hops of a route that IPv6 would join with others.
fn joinable(action: &Action, is_ipv6: bool) -> Option<&[RouteHop]> {
    // What a router advertisement gave stays a route of its own.
    const RTPROT_RA: u8 = 9;
    match &action.delivery {
        Delivery::Hops(hops) if is_ipv6 && action.protocol != RTPROT_RA => {
            hops.iter().all(|hop| hop.gateway.is_some()).then_some(hops)
        }
        _ => None,
    }
}

/// Takes `hops` out of the IPv6 multipath route. Gives its place, and the hops that it has left.
fn without(peers: &[Action], hops: &[RouteHop]) -> Option<(usize, Vec<RouteHop>)> {
    let mut peers = peers.iter().enumerate();
    let (place, known) = peers.find_map(|(place, peer)| Some((place, joinable(peer, true)?)))?;
    let is_kept = |known: &&RouteHop| !hops.iter().any(|hop| is_same_hop(hop, known));
    Some((place, known.iter().filter(is_kept).copied().collect()))
}

/// `flags` are those of the event's netlink header.
pub(super) fn add(peers: &mut Vec<Action>, new: Action, flags: u16, is_ipv6: bool) -> Outcome {
    let replaces = flags & NLM_F_REPLACE != 0;
    // The kernel sets NLM_F_EXCL to say that it had no route with this prefix and metric.
    if peers.is_empty() || flags & NLM_F_EXCL != 0 || replaces && peers.len() == 1 {
        *peers = vec![new];
        return Outcome::Exact;
    }
    if let Some(same) = peers.iter_mut().find(|peer| is_same_route(peer, &new)) {
        *same = new;
        // A change to a nexthop object is told as a replacement of each route by itself. Otherwise the
        // two differ in something that is not kept, such as an MTU.
        return match (replaces, &same.delivery) {
            (true, Delivery::Object(_)) => Outcome::Exact,
            (true, _) => Outcome::Ambiguous,
            (false, _) => Outcome::Unexpected,
        };
    }
    let hops = joinable(&new, is_ipv6);
    if replaces {
        let is_alike = |peer: &Action| joinable(peer, is_ipv6).is_some() == hops.is_some();
        let place = peers.iter().position(is_alike).unwrap_or(0);
        peers[place] = new;
        return Outcome::Ambiguous;
    }
    match hops.and_then(|hops| Some((without(peers, hops)?, hops))) {
        Some(((place, others), hops)) => {
            peers[place].delivery = Delivery::Hops([&others, hops].concat());
        }
        None if is_ipv6 || flags & NLM_F_APPEND != 0 => peers.push(new),
        None => peers.insert(0, new),
    }
    Outcome::Exact
}

pub(super) fn delete(peers: &mut Vec<Action>, old: &Action, is_ipv6: bool) -> Outcome {
    let place = match joinable(old, is_ipv6).and_then(|hops| without(peers, hops)) {
        Some((place, others)) if others.is_empty() => Some(place),
        Some((place, others)) => {
            peers[place].delivery = Delivery::Hops(others);
            return Outcome::Exact;
        }
        None => peers.iter().position(|peer| is_same_route(peer, old)),
    };
    match place {
        Some(place) => drop(peers.remove(place)),
        None if peers.is_empty() => {}
        None => return Outcome::Unexpected,
    }
    Outcome::Exact
}
