//! The acceptance run of OVN's RFC "Add TCP health checks for EVPN backends".

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use evpulse_lab::{Backend, Connection, Family, Lab};

use crate::support::*;

const BATCH: usize = 128;

struct Run<'a> {
    rig: &'a Rig,
    /// Each with the name of the backend that first answered on it.
    established: Vec<(String, Connection)>,
    /// Connections opened in search of those.
    searched: usize,
    requests: usize,
}

impl Run<'_> {
    /// Opens connections through the VIP until there is one to each of `count` backends.
    fn establish(&mut self, family: Family, count: usize) -> Result<()> {
        let mut found = BTreeMap::new();
        while found.len() < count {
            self.searched += 1;
            ensure!(self.searched < 1000, "only {:?} answer", found.keys());
            let mut connection = self.rig.client.open(frontend(family, 1))?;
            found.insert(connection.request()?, connection);
        }
        self.established.extend(found);
        Ok(())
    }

    /// One batch of fresh requests, with no second try, and one on each established connection.
    fn reaches(&mut self, family: Family, backends: &[&Backend]) -> Result<()> {
        let answers = self.rig.client.requests(frontend(family, 1), BATCH)?;
        self.requests += answers.values().sum::<usize>();
        let wanted: Vec<_> = backends.iter().map(|backend| backend.name()).collect();
        assert_eq!(answers.keys().collect::<Vec<_>>(), wanted);
        for (name, connection) in &mut self.established {
            assert_eq!(connection.request()?, *name);
        }
        Ok(())
    }
}

#[test]
fn each_of_eight_listeners_leaves_and_returns_and_no_request_fails() -> Result<()> {
    let (rig, backends) = Rig::on(Lab::new()?, [(2, 11), (3, 12), (4, 13), (2, 14)])?;
    let all = backends.each_ref();
    let daemon = rig.start(&pool("web", 1, &all, QUICK))?;
    for address in addresses(&all, SERVICE) {
        wait_slot(rig.host(), address, true)?;
    }
    let mut run = Run {
        rig: &rig,
        established: Vec::new(),
        searched: 0,
        requests: 0,
    };
    for family in Family::BOTH {
        run.establish(family, all.len())?;
        run.reaches(family, &all)?;
    }

    for family in Family::BOTH {
        for failing in all {
            let address = failing.address(family, SERVICE);
            failing.stop(address)?;
            daemon.wait_backend(address, "down", "refused")?;
            wait_slot(rig.host(), address, false)?;
            let mut healthy = all.to_vec();
            healthy.retain(|backend| backend.name() != failing.name());
            run.reaches(family, &healthy)?;

            failing.listen(address)?;
            daemon.wait_backend(address, "up", "ok")?;
            wait_slot(rig.host(), address, true)?;
            run.reaches(family, &all)?;
        }
    }
    for family in Family::BOTH {
        run.reaches(family, &all)?;
    }

    let (requests, established) = (run.requests, run.established.len());
    println!("{requests} requests, none failed; {established} connections kept their backend");
    assert_eq!((requests, established), (2560, 8));
    // No connection was made anew, and no probe reached an application.
    let accepted: usize = all.iter().map(|backend| backend.accepted()).sum();
    assert_eq!(accepted, requests + run.searched);
    // Up, down and up: a listener's failure touched neither its other family nor its neighbours.
    for backend in daemon.status()?.backends() {
        assert_eq!(backend.transitions, 3, "{backend:?}");
    }
    replies_came_by_xdp(&daemon)
}
