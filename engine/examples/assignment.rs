//! Simulates how a large fleet shares its pools: `assignment [HOSTS [POOLS]]`.

use evpulse_engine::fleet::assign::{choose, hash};

const OBSERVERS: usize = 3;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |place, default| {
        std::env::args()
            .nth(place)
            .map_or(Ok(default), |it| it.parse())
    };
    let (count, pools): (usize, usize) = (argument(1, 1000)?, argument(2, 1_250_000)?);
    if count <= OBSERVERS {
        return Err(format!("it takes more than {OBSERVERS} hosts").into());
    }
    let hosts: Vec<_> = (0..count)
        .map(|it| (hash(&format!("hv{it}")), it))
        .collect();
    let (mut loads, mut inherited) = (vec![0_usize; count], vec![0_usize; count]);
    let started = std::time::Instant::now();
    for pool in (0..pools).map(|it| hash(&format!("pool{it}"))) {
        let before = choose(pool, hosts.iter().copied(), OBSERVERS);
        before.iter().for_each(|&host| loads[host] += 1);
        if before.contains(&0) {
            let after = choose(pool, hosts[1..].iter().copied(), OBSERVERS);
            let successors = after.into_iter().filter(|host| !before.contains(host));
            successors.for_each(|host| inherited[host] += 1);
        }
    }
    let took = started.elapsed();
    let moved: usize = inherited.iter().sum();
    loads.sort_unstable();
    inherited.sort_unstable();
    let [least, median, most] = [0, count / 2, count - 1].map(|place| loads[place]);
    println!("{pools} pools on {count} hosts, assigned in {took:.1?}");
    println!("pools of a host: {least} to {most}, median {median}");
    println!(
        "a host dies: {moved} pools move, at most {} to one host",
        inherited[count - 1]
    );
    Ok(())
}
