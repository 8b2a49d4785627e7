//! Which hosts check a pool: rendezvous hashing, so that every host reaches the same answer by
//! itself, and a host that comes or goes moves only its own share.

/// FNV-1a, then SplitMix64's finish. Every version of evpulse must agree on it.
pub fn hash(name: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    mix(name.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The first `count` of `hosts` for a pool, best first. The pool and each host come as their
/// [`hash`].
pub fn choose<T: Copy>(pool: u64, hosts: impl Iterator<Item = (u64, T)>, count: usize) -> Vec<T> {
    let mut best: Vec<(u64, T)> = Vec::with_capacity(count + 1);
    for (hash, host) in hosts {
        let score = mix(pool ^ hash);
        if best.len() < count || best.last().is_some_and(|last| score > last.0) {
            best.insert(best.partition_point(|it| it.0 >= score), (score, host));
            best.truncate(count);
        }
    }
    best.into_iter().map(|(_, host)| host).collect()
}

/// The hosts whose votes count. One that is no longer `assigned` stays among them until a successor
/// has a result for every backend, which puts that one among the best of the `ready`.
pub fn observers<T: Copy + PartialEq>(assigned: &[T], mut ready: Vec<T>) -> Vec<T> {
    for host in assigned {
        if ready.len() < assigned.len() && !ready.contains(host) {
            ready.push(*host);
        }
    }
    ready
}

#[cfg(test)]
mod tests {
    use super::*;

    fn among(pool: usize, hosts: std::ops::Range<usize>) -> Vec<usize> {
        let hosts = hosts.map(|host| (hash(&format!("hv{host}")), host));
        choose(hash(&format!("pool{pool}")), hosts, 3)
    }

    #[test]
    fn the_hash_is_part_of_the_format() {
        // The test vectors of FNV-1a and of SplitMix64.
        assert_eq!(hash("a"), mix(0xaf63_dc4c_8601_ec8c));
        assert_eq!(mix(0x9e37_79b9_7f4a_7c15), 0xe220_a839_7b1d_cdaf);
    }

    #[test]
    fn load_is_even_and_a_new_host_takes_only_its_share() {
        let mut load = [0; 10];
        for pool in 0..10_000 {
            let (before, after) = (among(pool, 0..9), among(pool, 0..10));
            assert_eq!(after.len(), 3);
            assert!(after.iter().all(|it| *it == 9 || before.contains(it)));
            after.iter().for_each(|&host| load[host] += 1);
        }
        assert!(load.iter().all(|it| (2800..3200).contains(it)), "{load:?}");
        assert_eq!(among(0, 0..2).len(), 2);
    }

    #[test]
    fn an_observer_is_replaced_only_by_a_host_that_is_ready() {
        assert_eq!(observers(&[4, 1, 2], vec![1, 2, 3]), [1, 2, 3]);
        assert_eq!(observers(&[4, 1, 2], vec![4, 1, 2]), [4, 1, 2]);
        assert_eq!(observers(&[4, 1, 2], vec![2]), [2, 4, 1]);
    }
}
