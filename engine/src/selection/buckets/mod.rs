//! The consistent hash of `balance = "source-ip"` and `"source-ip-port"`.
//!
//! A load balancer hashes a client, and the first bits of that number are its bucket. This module
//! gives each bucket a backend by weighted rendezvous hashing, so that a backend which leaves gives
//! up its own buckets and changes no other.
//!
//! A large pool needs more buckets, and doubling them at once would move half of the clients. So each
//! further backend splits a few, and one half of a split bucket keeps the backend that the whole had.
//!
//! Every host and every release must work out the same, so all of it is integer arithmetic.

use std::net::SocketAddr;

use siphasher::sip::SipHasher13;

use super::Target;

/// The least and the most bits of a client's hash that make a bucket.
pub const LEAST_DEPTH: u32 = 11;
const GREATEST_DEPTH: u32 = 16;
/// Splitting this many of the least number of buckets moves 1 client in 128.
const BUCKETS_PER_BACKEND: usize = 32;

/// A port for HTTPS is hashed as its twin for HTTP, so that pools for the two choose the same
/// machine. That cannot hold for all ports, since backends on one machine must be hashed apart.
const TWIN_PORTS: [(u16, u16); 2] = [(443, 80), (8443, 8080)];

/// The unit of the times in [`winners`].
const MEAN_TIME: u64 = 1 << 48;

/// The clients whose hash starts with the `depth` bits of `index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    pub depth: u32,
    pub index: u32,
    /// Its place among the targets.
    pub target: u32,
}

fn bucket_count(backends: usize) -> usize {
    (backends * BUCKETS_PER_BACKEND).clamp(1 << LEAST_DEPTH, 1 << GREATEST_DEPTH)
}

/// The depth of the smallest buckets that this many backends have.
pub fn needed_depth(backends: usize) -> u32 {
    bucket_count(backends).next_power_of_two().ilog2()
}

/// Buckets of at most `max_depth` that hold each client once, by depth and then by index. There are
/// none if no target has a weight.
pub fn assign(targets: &[Target], max_depth: u32) -> Vec<Bucket> {
    let claimants = claimants(targets);
    if claimants.is_empty() {
        return Vec::new();
    }
    let count = bucket_count(claimants.len()).min(1 << max_depth.max(LEAST_DEPTH));
    let (mut depth, mut whole) = (LEAST_DEPTH, winners(&claimants, 0, LEAST_DEPTH));
    let mut halves = Vec::new();
    while whole.len() + halves.len() / 2 < count {
        if !halves.is_empty() {
            (depth, whole) = (depth + 1, halves);
        }
        let split = whole.iter().zip(winners(&claimants, depth, depth));
        let split = split.take(count - whole.len());
        halves = split.flat_map(|(&left, right)| [left, right]).collect();
    }
    let at_depth = |depth, targets: Vec<u32>| {
        (0..).zip(targets).map(move |(index, target)| Bucket {
            depth,
            index,
            target,
        })
    };
    let whole = at_depth(depth, whole).skip(halves.len() / 2);
    whole.chain(at_depth(depth + 1, halves)).collect()
}

/// A backend that claims buckets.
struct Claimant {
    target: u32,
    weight: u64,
    seed: u64,
}

/// By address, which settles ties.
fn claimants(targets: &[Target]) -> Vec<Claimant> {
    let mut sorted: Vec<_> = (0..).zip(targets).filter(|it| it.1.weight > 0).collect();
    sorted.sort_unstable_by_key(|it| it.1.address);
    let is_absent =
        |address: &SocketAddr| (sorted.binary_search_by_key(address, |it| it.1.address)).is_err();
    let claimant = |&(target, &Target { address, weight }): &(u32, &Target)| {
        let twin = TWIN_PORTS.iter().find(|it| it.0 == address.port());
        let twin = twin.map(|it| SocketAddr::new(address.ip(), it.1));
        let name = twin.filter(is_absent).unwrap_or(address).to_string();
        Claimant {
            target,
            weight: weight.into(),
            seed: SipHasher13::new().hash(name.as_bytes()),
        }
    };
    sorted.iter().map(claimant).collect()
}

/// The target that claims each of `2^bits` buckets first. Each `series` has other outcomes.
///
/// A backend claims all buckets, in an order of its own, at times that are spread exponentially at the
/// rate of its weight. So it is first at a bucket with a chance in proportion to its weight. Only early
/// claims can be first, so the cost is that of about 12 claims a bucket, however many backends there are.
fn winners(claimants: &[Claimant], series: u32, bits: u32) -> Vec<u32> {
    let count = 1_usize << bits;
    // With a weight of 1, claim number `n` is made between these times `n` and `n + 1`.
    let mut times = vec![0; count + 1];
    for n in 0..count {
        times[n + 1] = times[n] + MEAN_TIME / (count - n) as u64;
    }
    let total_weight: u64 = claimants.iter().map(|it| it.weight).sum();
    let mut first = vec![(u64::MAX, 0); count];
    let mut made = vec![0; claimants.len()];
    let mut horizon = 0;
    while first.iter().any(|&(time, _)| time >= horizon) {
        horizon += 4 * MEAN_TIME / total_weight;
        for (place, (claimant, n)) in claimants.iter().zip(&mut made).enumerate() {
            let key = mix(claimant.seed ^ u64::from(series));
            let keys = [1, 2, 3].map(|round| mix(!key ^ round));
            while *n < count && times[*n] / claimant.weight < horizon {
                let (start, end) = (times[*n], times[*n + 1]);
                let time = start + ((end - start) >> 16) * (mix(key ^ *n as u64) >> 48);
                let bucket = &mut first[permuted(*n as u64, bits, keys) as usize];
                *bucket = (*bucket).min((time / claimant.weight, place));
                *n += 1;
            }
        }
    }
    first.iter().map(|it| claimants[it.1].target).collect()
}

/// The output function of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// A permutation of the numbers of `bits` bits, since each step can be undone.
fn permuted(value: u64, bits: u32, keys: [u64; 3]) -> u64 {
    keys.into_iter().fold(value, |value, key| {
        let value = value.wrapping_mul(key | 1).wrapping_add(key >> 32) & ((1 << bits) - 1);
        value ^ value >> (bits / 2)
    })
}

#[cfg(test)]
mod tests;
