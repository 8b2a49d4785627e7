//! What the provider leaves to the OVN provider, what it refuses, and how it starts.

use anyhow::{Result, ensure};
use evpulse_lab::ovn::{Central, Suite};
use evpulse_lab::{WAIT_TIMEOUT, wait_for};
use serde_json::{Value, json};

use crate::balancer::{Balancer, member, monitor, request};
use crate::{PROVIDER, Setup, web_server};

#[test]
#[ignore = "needs OpenStack and Debian experimental's OVN; `make matrix` runs it"]
fn members_with_a_logical_port_stay_with_ovn_and_what_cannot_be_honoured_is_refused() -> Result<()>
{
    // 26.03 drops the fabric's replies on a switch that has a security group.
    let setup = Setup::on(Suite::Experimental)?;
    let cloud = &setup.cloud;
    let instance = setup.lab.add_netns("instance")?;
    cloud.add_port(&instance, "blue", &["198.18.0.20"])?;
    instance.ip("address add 198.18.0.20/25 dev eth0\nroute add default via 198.18.0.1")?;
    let mut b20 = web_server(&instance, "b20", "")?;
    let (_b12, mut b12) = setup.add_web_server(2, 12, "")?;
    let members = [member(cloud, 12, json!({}))?, member(cloud, 20, json!({}))?];
    let pool = json!({"members": members, "healthmonitor": monitor("TCP", json!({}))});

    let stock = Balancer::create(cloud, "ovn", "100.127.0.11", pool.clone())?;
    stock.wait_statuses("DEGRADED", "b12=ERROR b20=ONLINE")?;
    let mixed = Balancer::create(cloud, PROVIDER, "100.127.0.10", pool)?;
    let wait_answers = |expected| setup.wait_answers(&cloud.client, &mixed.vip, expected);
    mixed.wait_statuses("ONLINE", "b12=ONLINE b20=ONLINE")?;
    wait_answers("b12 b20")?;
    b20.server.stop()?;
    mixed.wait_statuses("DEGRADED", "b12=ONLINE b20=ERROR")?;
    wait_answers("b12")?;
    b20.server.start()?;
    b12.server.stop()?;
    mixed.wait_statuses("DEGRADED", "b12=ERROR b20=ONLINE")?;
    wait_answers("b20")?;
    b12.server.start()?;
    let checked = setup.daemon.status()?;
    let checked = checked.backends().map(|it| it.address.to_string());
    assert!(checked.into_iter().all(|it| it == "198.18.0.12:80"));
    mixed.delete_monitor()?;
    mixed.wait_statuses("ONLINE", "b12=NO_MONITOR b20=NO_MONITOR")?;
    wait_answers("b12 b20")?;
    stock.wait_statuses("DEGRADED", "b12=ERROR b20=ONLINE")?;

    let http = || monitor("HTTP", json!({}));
    let cause = "member 198.18.0.20:80 has a logical port";
    mixed.refuses("POST", "healthmonitors", mixed.new_monitor(http()), cause)?;
    let port = json!({"member": {"monitor_port": 81}});
    mixed.refuses("PUT", &mixed.member_path("b20")?, port, cause)?;
    let whole = json!({"members": members, "healthmonitor": http()});
    let whole = request(cloud, PROVIDER, "100.127.0.12", whole)?;
    mixed.refuses("POST", "loadbalancers", whole, cause)?;
    let ports = cloud.neutron().get("ports")?.to_string();
    assert!(ports.contains("100.127.0.10\"") && !ports.contains("100.127.0.12\""));

    mixed.change("DELETE", &mixed.member_path("b20")?, Value::Null)?;
    mixed.add_monitor(http())?;
    mixed.wait_statuses("ONLINE", "b12=ONLINE")?;
    let path = mixed.members_path();
    mixed.refuses("PUT", &path, json!({"members": members}), cause)?;
    let front = cloud.neutron().id("subnets", "front")?;
    let unmapped = json!({"address": "100.127.0.99", "subnet_id": front});
    for (id, keys, cause) in [
        (20, json!({}), cause),
        (99, unmapped, "mapped to no zone"),
        (13, json!({"monitor_address": "198.18.0.9"}), "monitor_addr"),
        (13, json!({"weight": 0}), "weight must be 1"),
        (13, json!({"backup": true}), "no backup members"),
    ] {
        let body = json!({"member": member(cloud, id, keys)?});
        mixed.refuses("POST", &path, body, cause)?;
    }
    for (keys, cause) in [
        (json!({"timeout": 2}), "at most the delay"),
        (json!({"http_version": 1.0}), "HTTP/1.1"),
        (json!({"http_method": "CONNECT"}), "CONNECT"),
        (json!({"expected_codes": "299-200"}), "backwards"),
        (json!({"url_path": "/a#b"}), "%23"),
    ] {
        let body = json!({"healthmonitor": keys});
        mixed.refuses("PUT", &mixed.monitor_path()?, body, cause)?;
    }
    setup.ensure_quiet()
}

fn wait_b12(ovn: &Central, status: &str) -> Result<()> {
    ovn.wait_status("198.18.0.12:80".parse()?, status)
}

#[test]
#[ignore = "needs OpenStack and Debian sid's OVN; `make matrix` runs it"]
fn the_agent_catches_up_when_it_starts_and_an_unsupported_version_is_named() -> Result<()> {
    let mut setup = Setup::start()?;
    let (_b12, b12) = setup.add_web_server(2, 12, "")?;
    let pool = json!({
        "members": [member(&setup.cloud, 12, json!({}))?],
        "healthmonitor": monitor("HTTP", json!({"url_path": "/healthz"})),
    });
    let id = Balancer::create(&setup.cloud, PROVIDER, "100.127.0.10", pool)?.id;
    wait_b12(&setup.cloud.ovn, "online")?;
    setup.cloud.stop_octavia()?;
    b12.set_failing(true)?;
    wait_b12(&setup.cloud.ovn, "offline")?;

    let alone = (setup.settings).replace("agents = ovn,ovn-evpulse", "agents = ovn-evpulse");
    assert_ne!(alone, setup.settings);
    setup.cloud.start_octavia(&alone)?;
    let cloud = &setup.cloud;
    let tree = || cloud.show(&format!("loadbalancer status show {id}"));
    crate::wait_statuses(tree, "ERROR", "b12=ERROR")?;
    b12.set_failing(false)?;
    // Floating IPs are the work of the OVN provider's agent, which is not enabled now.
    cloud.run(&format!(
        "openstack floating ip create --floating-ip-address 203.0.113.10 --port ovn-lb-vip-{id} public"
    ))?;
    setup.wait_answers(&cloud.outside, "203.0.113.10:80", "b12")?;
    setup.ensure_quiet()?;

    setup.cloud.pretend_ovn_provider_is("12.0.0")?;
    setup.cloud.start_octavia(&setup.settings)?;
    wait_for("both services to name the version", WAIT_TIMEOUT, || {
        for log in setup.cloud.octavia_logs() {
            let refusal = "ovn-evpulse does not support ovn-octavia-provider 12.0.0";
            ensure!(log.contains(refusal), "one has not");
        }
        Ok(())
    })?;
    let providers = setup
        .cloud
        .run("openstack loadbalancer provider list -f value -c name")?;
    assert_eq!(providers.trim(), "ovn");
    Ok(())
}
