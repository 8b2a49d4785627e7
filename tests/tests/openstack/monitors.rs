//! Monitors of fabric members. A cloud is slow to start, so one is taken through all the steps.

use anyhow::{Result, ensure};
use evpulse_lab::servers::{Nginx, Request};
use evpulse_lab::{Backend, Certificates, Family, WAIT_TIMEOUT, wait_for, wait_until};
use evpulse_tests::DaemonExt;
use serde_json::{Value, json};

use crate::balancer::{Balancer, member, monitor};
use crate::{PROVIDER, Setup};

const BOTH_ONLINE: &str = "b12=ONLINE b13=ONLINE";
const B13_FAILED: &str = "b12=ONLINE b13=ERROR";
const UNCHECKED: &str = "b12=NO_MONITOR b13=NO_MONITOR";

struct Steps<'a> {
    setup: &'a Setup,
    web: Balancer<'a>,
    b12: (Backend, Nginx),
    b13: (Backend, Nginx),
}

#[test]
#[ignore = "needs OpenStack and Debian sid's OVN; `make matrix` runs it"]
fn each_monitor_and_setting_reaches_the_fabric_members() -> Result<()> {
    let setup = Setup::start()?;
    let certificates = Certificates::new(setup.lab.host(2).netns(), "members");
    certificates.add_authority("ca")?;
    certificates.issue("server", "ca", "DNS:other.example")?;
    let tls = |port| {
        let (listen, switch) = (Nginx::listen(port, "ssl"), Nginx::UNLESS_FAILING);
        let certificate = Nginx::present(&certificates, "server");
        format!("server {{ {listen} {certificate} {switch} return 204; }}")
    };
    let cloud = &setup.cloud;
    let members = [member(cloud, 12, json!({}))?, member(cloud, 13, json!({}))?];
    let steps = Steps {
        setup: &setup,
        b12: setup.add_web_server(2, 12, &tls(8443))?,
        b13: setup.add_web_server(3, 13, &tls(9443))?,
        web: Balancer::create(cloud, PROVIDER, "100.127.0.10", json!({"members": members}))?,
    };
    steps.a_monitor_comes_and_goes_with_no_outage()?;
    steps.https_with_a_port_for_each_member()?;
    steps.tls_hello()?;
    steps.ping()?;
    steps.http_that_is_changed()?;
    steps.a_second_listener()?;
    steps.a_batch_of_members()?;
    steps.another_load_balancer_with_the_same_member()?;
    steps.ipv6()?;
    steps.udp()?;
    setup.ensure_quiet()
}

fn wait_request(nginx: &Nginx, is_wanted: impl Fn(&Request) -> bool) -> Result<()> {
    wait_for("the monitor's request", WAIT_TIMEOUT, || {
        let requests = nginx.requests()?;
        ensure!(requests.iter().any(&is_wanted), "{:?}", requests.last());
        Ok(())
    })
}

impl Steps<'_> {
    fn wait_answers(&self, vip: &str, expected: &str) -> Result<()> {
        (self.setup).wait_answers(&self.setup.cloud.client, vip, expected)
    }

    /// Whether northd has ever had the VIP drop connections, by its database's journal.
    fn has_dropped(&self) -> Result<bool> {
        let journal = std::fs::read_to_string(self.setup.cloud.ovn.path("sb0.db"))?;
        let records = journal.lines().filter(|line| line.starts_with('{'));
        let records = records.map(serde_json::from_str::<Value>);
        let records = records.collect::<Result<Vec<_>, _>>()?;
        let flows = records
            .iter()
            .filter_map(|it| it["Logical_Flow"].as_object());
        Ok(flows.flat_map(|it| it.values()).any(|flow| {
            let [matched, actions] = ["match", "actions"].map(|it| flow[it].to_string());
            matched.contains("100.127.0.10") && actions.contains("drop")
        }))
    }

    fn a_monitor_comes_and_goes_with_no_outage(&self) -> Result<()> {
        let web = &self.web;
        web.wait_statuses("ONLINE", UNCHECKED)?;
        web.add_monitor(monitor("HTTP", json!({"url_path": "/healthz"})))?;
        wait_request(&self.b12.1, |it| it.uri == "/healthz")?;
        web.wait_statuses("ONLINE", BOTH_ONLINE)?;
        web.delete_monitor()?;
        web.wait_statuses("ONLINE", UNCHECKED)?;
        self.wait_answers(&web.vip, "b12 b13")?;
        assert!(!self.has_dropped()?);
        Ok(())
    }

    fn https_with_a_port_for_each_member(&self) -> Result<()> {
        let web = &self.web;
        web.set_member("b12", json!({"monitor_port": 8443}))?;
        web.set_member("b13", json!({"monitor_port": 9443}))?;
        let settings = json!({
            "url_path": "/ready?deep=\"1\"",
            "http_method": "OPTIONS",
            "expected_codes": "202, 204",
            "domain_name": "www.example.com",
            "http_version": 1.1,
        });
        web.add_monitor(monitor("HTTPS", settings))?;
        for (nginx, port) in [(&self.b12.1, 8443), (&self.b13.1, 9443)] {
            wait_request(nginx, |it| {
                (it.port, &*it.method, &*it.uri) == (port, "OPTIONS", "/ready?deep=\"1\"")
                    && [&it.host, &it.server_name] == ["www.example.com"; 2]
            })?;
        }
        web.wait_statuses("ONLINE", BOTH_ONLINE)?;
        web.set_monitor(json!({"expected_codes": "500-503"}))?;
        web.wait_statuses("ERROR", "b12=ERROR b13=ERROR")?;
        wait_until("the VIP to be empty", WAIT_TIMEOUT, || self.has_dropped())?;
        self.b12.1.set_failing(true)?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;
        self.wait_answers(&web.vip, "b12")?;
        self.b12.1.set_failing(false)?;
        web.delete_monitor()?;
        web.wait_statuses("ONLINE", UNCHECKED)?;
        self.wait_answers(&web.vip, "b12 b13")
    }

    fn tls_hello(&self) -> Result<()> {
        let web = &self.web;
        web.set_member("b13", json!({"monitor_port": null}))?;
        web.add_monitor(monitor("TLS-HELLO", json!({})))?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;
        (self.setup.daemon).wait_backend(self.b13.0.address(Family::V4, 80), "down", "tls")?;
        web.set_member("b13", json!({"monitor_port": 9443}))?;
        web.wait_statuses("ONLINE", BOTH_ONLINE)?;
        web.delete_monitor()
    }

    fn ping(&self) -> Result<()> {
        let web = &self.web;
        for name in ["b12", "b13"] {
            web.set_member(name, json!({"monitor_port": null}))?;
        }
        let ignore = |on| (self.b13.0.netns()).sysctl(&[("ipv4/icmp_echo_ignore_all", on)]);
        ignore("1")?;
        web.add_monitor(monitor("PING", json!({})))?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;
        self.wait_answers(&web.vip, "b12")?;
        ignore("0")?;
        web.wait_statuses("ONLINE", BOTH_ONLINE)?;
        web.delete_monitor()
    }

    /// Leaves the monitor on, and b13 failing it.
    fn http_that_is_changed(&self) -> Result<()> {
        let (web, daemon) = (&self.web, &self.setup.daemon);
        self.b13.1.set_failing(true)?;
        web.add_monitor(monitor("HTTP", json!({"delay": 2})))?;
        wait_request(&self.b13.1, |it| it.uri == "/" && it.protocol == "HTTP/1.1")?;
        web.wait_statuses("ONLINE", BOTH_ONLINE)?;
        web.set_monitor(json!({"url_path": "/healthz", "delay": 1}))?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;

        web.set_monitor(json!({"admin_state_up": false}))?;
        web.wait_statuses("ONLINE", UNCHECKED)?;
        self.wait_answers(&web.vip, "b12 b13")?;
        wait_until("the probes to stop", WAIT_TIMEOUT, || {
            Ok(daemon.metric("evpulse_monitors")? == 0.0)
        })?;
        web.set_monitor(json!({"admin_state_up": true}))?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;

        web.set_member("b13", json!({"admin_state_up": false}))?;
        web.set_member("b13", json!({"name": "b13"}))?;
        web.wait_statuses("ONLINE", "b12=ONLINE b13=OFFLINE")?;
        web.set_member("b13", json!({"admin_state_up": true}))?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;

        // The OVN provider answers this with ONLINE, whatever the members are.
        let path = format!("loadbalancers/{}", web.id);
        web.change(
            "PUT",
            &path,
            json!({"loadbalancer": {"admin_state_up": true}}),
        )?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;
        self.wait_answers(&web.vip, "b12")
    }

    fn a_second_listener(&self) -> Result<()> {
        let web = &self.web;
        let listener = json!({"listener": {
            "name": "second",
            "loadbalancer_id": web.id,
            "default_pool_id": web.pool,
            "protocol": "TCP",
            "protocol_port": 81,
        }});
        web.change("POST", "listeners", listener)?;
        self.wait_answers("100.127.0.10:81", "b12")?;
        self.wait_answers(&web.vip, "b12")?;
        let second = self.setup.cloud.octavia().id("listeners", "second")?;
        web.change("DELETE", &format!("listeners/{second}"), Value::Null)?;
        self.wait_answers(&web.vip, "b12")
    }

    fn a_batch_of_members(&self) -> Result<()> {
        let (web, cloud) = (&self.web, &self.setup.cloud);
        let _b14 = self.setup.add_web_server(3, 14, "")?;
        let replace = |ids: &[u8]| {
            let members = ids.iter().map(|id| member(cloud, *id, json!({})));
            let members = members.collect::<Result<Vec<_>>>()?;
            web.change("PUT", &web.members_path(), json!({"members": members}))
        };
        replace(&[13, 14])?;
        web.wait_statuses("DEGRADED", "b13=ERROR b14=ONLINE")?;
        self.wait_answers(&web.vip, "b14")?;
        replace(&[12, 13, 14])?;
        web.wait_statuses("DEGRADED", "b12=ONLINE b13=ERROR b14=ONLINE")?;
        web.change("DELETE", &web.member_path("b14")?, Value::Null)?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;
        let rows = cloud.ovn.run("ovn-nbctl list Load_Balancer")?;
        assert!(rows.contains("198.18.0.13") && !rows.contains("198.18.0.14"));
        Ok(())
    }

    fn another_load_balancer_with_the_same_member(&self) -> Result<()> {
        let cloud = &self.setup.cloud;
        let members = [member(cloud, 13, json!({}))?];
        let pool = json!({"members": members, "healthmonitor": monitor("TCP", json!({}))});
        let other = Balancer::create(cloud, PROVIDER, "100.127.0.11", pool)?;
        self.wait_answers(&other.vip, "b13")?;
        other.wait_statuses("ONLINE", "b13=ONLINE")?;
        self.web.wait_statuses("DEGRADED", B13_FAILED)?;
        self.wait_answers(&self.web.vip, "b12")
    }

    fn ipv6(&self) -> Result<()> {
        let cloud = &self.setup.cloud;
        let subnet = cloud.neutron().id("subnets", "blue6")?;
        let in_ipv6 = |id| {
            let address = format!("2001:db8:100::{id}");
            member(cloud, id, json!({"address": address, "subnet_id": subnet}))
        };
        let pool = json!({
            "members": [in_ipv6(12)?, in_ipv6(13)?],
            "healthmonitor": monitor("HTTP", json!({"url_path": "/healthz"})),
        });
        let web = Balancer::create(cloud, PROVIDER, "2001:db8:d::10", pool)?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;
        self.wait_answers(&web.vip, "b12")?;
        self.b13.1.set_failing(false)?;
        web.wait_statuses("ONLINE", BOTH_ONLINE)?;
        self.wait_answers(&web.vip, "b12 b13")
    }

    /// Only b12 has the UDP port open, but both have the TCP port.
    fn udp(&self) -> Result<()> {
        let cloud = &self.setup.cloud;
        self.b12.0.listen_udp(self.b12.0.address(Family::V4, 80))?;
        let pool = json!({
            "protocol": "UDP",
            "members": [member(cloud, 12, json!({}))?, member(cloud, 13, json!({}))?],
            "healthmonitor": monitor("UDP-CONNECT", json!({"delay": 3, "max_retries_down": 1})),
        });
        let dns = Balancer::create(cloud, PROVIDER, "100.127.0.12", pool)?;
        dns.wait_statuses("DEGRADED", B13_FAILED)?;
        dns.delete_monitor()?;
        self.b12.1.set_failing(true)?;
        dns.add_monitor(monitor("HTTP", json!({"url_path": "/healthz"})))?;
        dns.wait_statuses("DEGRADED", "b12=ERROR b13=ONLINE")?;

        dns.change("DELETE", &format!("pools/{}", dns.pool), Value::Null)?;
        wait_for("the pool to leave nothing", WAIT_TIMEOUT, || {
            let row = cloud
                .ovn
                .run(&format!("ovn-nbctl list Load_Balancer {}", dns.id))?;
            ensure!(!row.contains("evpulse"), "{row}");
            Ok(())
        })
    }
}
