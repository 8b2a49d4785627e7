//! Frontends without `announce`, whose addresses somebody else gives the hosts.

use anyhow::{Result, ensure};
use evpulse_lab::VNI;
use evpulse_lab::vips::{Fault, Mode, VipLab};

use crate::rig::web_pool;

fn start_unannounced(lab: &mut VipLab) -> Result<()> {
    let pool = web_pool(lab).replace("announce = true\n", "");
    lab.start(&lab.config(&pool))?;
    for &host in &lab.balancers {
        lab.daemon(host).wait_all_up()?;
    }
    for web in lab.frontends(1, 80) {
        ensure!(lab.holders(web.ip())?.is_empty());
        ensure!(lab.served_by(web).is_err(), "{web} is served");
    }
    Ok(())
}

#[test]
fn a_bridged_frontend_is_served_by_the_host_that_is_given_its_address() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Bridged).etcd(true).build()?;
    start_unannounced(&mut lab)?;
    for web in lab.frontends(1, 80) {
        let (vip, svi) = (web.ip(), lab.host(2).bridge(VNI));
        // Otherwise IPv6 would masquerade to it.
        (lab.host(2).netns()).ip(&format!("address add {vip} dev {svi} preferred_lft 0"))?;
        assert_eq!(lab.wait_holder(web)?, 2);
    }
    Ok(())
}

#[test]
fn a_routed_frontend_is_served_by_the_hosts_that_are_given_its_address() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Routed).bfd(true).build()?;
    start_unannounced(&mut lab)?;
    let web = lab.frontends(1, 80);
    for to in web {
        for &host in &lab.balancers {
            (lab.host(host).netns()).ip(&format!("address add {} dev lo", to.ip()))?;
        }
        lab.wait_served_by(to, &[1, 2])?;
    }
    lab.under_attempts(&web, |_| Ok(()))?.ensure_none_lost()?;
    let tally = lab.under_attempts(&web, |lab| {
        lab.inflict(1, Fault::CutOff)?;
        (web.iter()).try_for_each(|&to| lab.wait_served_by(to, &[2]))
    })?;
    ensure!(tally.ensure_none_lost().is_err(), "{tally}");
    Ok(())
}
