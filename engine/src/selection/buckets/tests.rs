use std::collections::HashMap;
use std::net::Ipv4Addr;

use super::*;

fn machines(port: u16, weights: impl IntoIterator<Item = u16>) -> Vec<Target> {
    let target = |(number, weight): (u32, _)| Target {
        address: (Ipv4Addr::from_bits(0xc612_0001 + number), port).into(),
        weight,
    };
    (0..).zip(weights).map(target).collect()
}

/// The backend for each value of the first 16 bits of a client's hash.
fn clients(targets: &[Target]) -> Vec<SocketAddr> {
    let mut clients = vec![None; 1 << GREATEST_DEPTH];
    for bucket in assign(targets, GREATEST_DEPTH) {
        assert!(bucket.depth <= needed_depth(targets.len()));
        let width = 1 << (GREATEST_DEPTH - bucket.depth);
        for client in &mut clients[bucket.index as usize * width..][..width] {
            let earlier = client.replace(targets[bucket.target as usize].address);
            assert_eq!(earlier, None, "buckets overlap");
        }
    }
    clients.into_iter().map(Option::unwrap).collect()
}

/// The share of the others' clients that move when the target at `place` leaves.
fn moved(targets: &[Target], place: usize) -> f64 {
    let mut rest = targets.to_vec();
    let gone = rest.remove(place).address;
    let pairs = clients(targets).into_iter().zip(clients(&rest));
    let others: Vec<_> = pairs.filter(|it| it.0 != gone).collect();
    others.iter().filter(|it| it.0 != it.1).count() as f64 / others.len() as f64
}

/// For each target, its share of the clients over the share that its weight asks for.
fn loads(targets: &[Target]) -> Vec<f64> {
    let (clients, mut counts) = (clients(targets), HashMap::new());
    for client in &clients {
        *counts.entry(client).or_insert(0.0) += 1.0;
    }
    let total: f64 = targets.iter().map(|it| f64::from(it.weight)).sum();
    let load = |it: &Target| {
        counts.get(&it.address).unwrap_or(&0.0) / clients.len() as f64 * total
            / f64::from(it.weight)
    };
    targets.iter().map(load).collect()
}

#[test]
fn a_backend_that_leaves_moves_no_other_client_of_a_small_pool_and_under_1_percent_of_any() {
    let mut random = fastrand::Rng::with_seed(1);
    let sizes = (2..10).chain([33, 64, 65, 66, 128, 129, 257, 1025, 2048, 2049, 5000]);
    for size in sizes {
        for heaviest in [1, 256] {
            let targets = machines(80, (0..size).map(|_| random.u16(1..=heaviest)));
            let most = if (65..=2048).contains(&size) {
                0.01
            } else {
                0.0
            };
            let moved = moved(&targets, random.usize(..size));
            assert!(moved <= most, "{moved} of {size} backends");
        }
    }
}

#[test]
fn backends_on_one_machine_have_their_own_shares_and_keep_them() {
    let targets = [80, 81, 8080].map(|port| machines(port, [1, 1])).concat();
    assert!(loads(&targets).iter().all(|it| (it - 1.0).abs() < 0.12));
    assert!((0..targets.len()).all(|place| moved(&targets, place) == 0.0));
    let twins = [machines(80, [1]), machines(443, [1])].concat();
    assert!(loads(&twins).iter().all(|it| (it - 1.0).abs() < 0.05));
}

#[test]
fn shares_follow_weights() {
    for weights in [
        &[1, 1][..],
        &[1, 2],
        &[100, 100, 100],
        &[10, 20, 30, 40],
        &[256, 64],
    ] {
        let loads = loads(&machines(80, weights.iter().copied()));
        assert!(
            loads.iter().all(|it| (it - 1.0).abs() < 0.1),
            "{weights:?}: {loads:?}"
        );
    }
    for (size, deviation) in [(10, 0.07), (64, 0.15), (200, 0.16), (2000, 0.17)] {
        let loads = loads(&machines(80, vec![1; size]));
        let variance = loads.iter().map(|it| (it - 1.0).powi(2)).sum::<f64>() / size as f64;
        assert!(variance.sqrt() < deviation, "{size}: {}", variance.sqrt());
    }
}

#[test]
fn the_order_of_the_backends_does_not_matter() {
    for size in [3, 300] {
        let mut targets = machines(80, (1..=7).cycle().take(size));
        let before = clients(&targets);
        fastrand::Rng::with_seed(1).shuffle(&mut targets);
        assert!(clients(&targets) == before);
    }
}

#[test]
fn pools_for_http_and_https_choose_the_same_machine() {
    for (https, http) in TWIN_PORTS {
        let [one, other] = [https, http].map(|port| assign(&machines(port, [1, 2, 3]), 16));
        assert!(one == other);
    }
}

#[test]
fn the_number_of_buckets_is_bounded() {
    for (size, max_depth, count) in [
        (0, 16, 0),
        (2, 16, 2048),
        (100, 16, 3200),
        (100, 11, 2048),
        (10_000, 16, 65_536),
    ] {
        assert_eq!(assign(&machines(80, vec![1; size]), max_depth).len(), count);
    }
}

/// Hosts of different releases serve one address together, so these must never change.
#[test]
fn the_assignment_is_that_of_earlier_releases() {
    let digest = |size| {
        let mut targets = machines(80, (1..=5).cycle().take(size));
        targets[0].address = "[2001:db8::1]:443".parse().unwrap();
        let buckets = assign(&targets, GREATEST_DEPTH).into_iter();
        buckets.fold(0, |digest, it| mix(digest ^ u64::from(it.target) ^ 1 << 32))
    };
    assert_eq!(
        [3, 300].map(digest),
        [15_770_317_939_544_492_701, 12_576_696_671_245_090_986]
    );
}
