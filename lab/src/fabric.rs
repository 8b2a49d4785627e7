//! The part of a lab that its backends refer to.

use crate::claim::Claim;
use crate::host::Host;
use crate::options::Options;

pub(crate) struct Fabric {
    pub hosts: Vec<Host>,
    pub options: Options,
    pub claim: Claim,
}

impl Fabric {
    pub fn host(&self, number: u8) -> &Host {
        let last = self.options.hosts;
        assert!(
            (1..=last).contains(&number),
            "the hosts are 1 to {last}, not {number}"
        );
        &self.hosts[usize::from(number - 1)]
    }
}
