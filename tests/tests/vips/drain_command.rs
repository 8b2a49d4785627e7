//! What `evpulse drain --host` says of each address.

use anyhow::Result;
use evpulse_lab::vips::{Mode, VipLab};

use crate::rig::{wait_vip, web_pool};

#[test]
fn a_drain_of_the_host_names_the_successor_and_warns_when_there_is_none() -> Result<()> {
    let mut lab = VipLab::builder(Mode::Routed).etcd(true).build()?;
    lab.start(&lab.config(&web_pool(&lab)))?;
    let web = lab.frontends(1, 80);
    for to in web {
        lab.wait_served_by(to, &[1, 2])?;
    }
    for (host, phrase) in [
        (1, "is announced by hv2"),
        (2, "is announced by no other host"),
    ] {
        let output = lab.daemon(host).command(&["drain", "--host"]).output()?;
        assert!(output.status.success(), "{output:?}");
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        for to in web {
            let line = format!("VIP {} in tenant blue {phrase}", to.ip());
            assert!(said.contains(&line), "no {line:?} in:\n{said}");
            assert!(!lab.holders(to.ip())?.contains(&host));
        }
    }
    lab.daemon(1).cli(&["undrain", "--host"])?;
    for to in web {
        wait_vip(lab.daemon(1), to.ip(), &["announced"])?;
        lab.wait_served_by(to, &[1])?;
    }
    Ok(())
}
