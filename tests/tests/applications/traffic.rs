//! Requests through the nftables output leave a backend whose port is open and whose application fails.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use evpulse_lab::servers::Nginx;
use evpulse_lab::{Family, VNI, WAIT_TIMEOUT, plan, pool_config, wait_for};

use crate::rig::{QUICK, Rig};

/// Enough that two backends both get some.
const REQUESTS: usize = 40;

#[test]
fn requests_leave_a_backend_that_answers_503_and_return_to_it() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.add_backend(3, 13)?;
    rig.lab.host(1).add_svi(VNI)?;
    let client = rig.lab.add_client(1)?;
    let mut servers = Vec::new();
    for backend in &rig.backends {
        let site = rig.site(&format!("return 200 {};", backend.name()));
        servers.push(Nginx::start(backend.netns(), &site)?);
    }
    let vips = Family::BOTH.map(|family| SocketAddr::new(plan::vip(family, 10), 80));
    let pool = pool_config("web", "blue", &rig.addresses(80));
    let [ipv4, ipv6] = vips;
    rig.daemon.write_config(&format!(
        "{}{pool}frontends = ['{ipv4}', '{ipv6}']\ncheck = {{ type = 'http', {QUICK} }}\n\
         [output.nftables]\n",
        rig.config(&[])
    ))?;
    rig.daemon.start(&[])?;

    let wait_answered_by = |names: &[&str]| {
        wait_for(&format!("answers from {names:?}"), WAIT_TIMEOUT, || {
            vips.iter().try_for_each(|&vip| {
                let answers = client.http_requests(vip, REQUESTS)?;
                ensure!(answers.keys().eq(names), "{vip} gave {answers:?}");
                Ok(())
            })
        })
    };
    wait_answered_by(&["b12", "b13"])?;
    servers[0].set_failing(true)?;
    wait_answered_by(&["b13"])?;
    servers[0].set_failing(false)?;
    wait_answered_by(&["b12", "b13"])
}
