//! The checks of docs/migrating.md, from top to bottom.

use anyhow::{Result, ensure};
use evpulse_lab::servers::{self, GrpcHealth, Nginx};
use evpulse_tests::Guide;

use crate::dns::ZONE;
use crate::rig::{Rig, Verdict, wait_pool};

#[test]
fn the_migration_guides_checks_pass_against_real_servers() -> Result<()> {
    let mut rig = Rig::new()?;
    let netns = rig.backend().netns();
    let nginx = Nginx::start(netns, &rig.site("return 200 'ready';"))?;
    let _redis = servers::redis(netns, "")?;
    let _dnsmasq = servers::dnsmasq(netns, ZONE)?;
    let mut health = GrpcHealth::start(netns, &rig.certificates, "server")?;
    health.set("shop.Cart", "SERVING")?;

    let (ca_file, config_file) = (rig.certificates.certificate("ca"), rig.daemon.config_path());
    let places = [
        ("/etc/evpulse/ca.pem", &*ca_file),
        ("/etc/evpulse/evpulse.toml", &config_file),
    ];
    let mut guide = Guide::read("migrating.md", &places)?;
    // tests/vips follows the rest.
    guide.split_off("keepalived")?;
    let mut config = guide.take("toml")?;
    rig.daemon.write_config(&config)?;
    rig.daemon.start(&[])?;
    for _each_product in ["HAProxy", "keepalived", "Kubernetes"] {
        config += &guide.take("toml")?;
    }
    rig.daemon.write_config(&config)?;

    let host = rig.lab.host(1).netns();
    guide.run(host, &rig.daemon)?;
    let status = rig.daemon.wait_all_up()?;
    assert_eq!(status.pools.len(), config.matches("[[pool]]").count());
    nginx.set_failing(true)?;
    wait_pool(&rig.daemon, "web", Verdict::Down("status", "HTTP 503"))?;
    let shown = guide.run(host, &rig.daemon)?;
    ensure!(shown.contains("HTTP 503"), "{shown}");
    guide.finish()
}
