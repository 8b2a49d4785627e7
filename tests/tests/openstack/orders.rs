//! Requests in less usual orders. Each step has a load balancer of its own, and b13 always fails.

use anyhow::{Result, ensure};
use evpulse_lab::openstack::Cloud;
use evpulse_lab::{WAIT_TIMEOUT, wait_for};
use serde_json::{Value, json};

use crate::balancer::{Balancer, id, member, monitor};
use crate::{PROVIDER, Setup};

const B13_FAILED: &str = "b12=ONLINE b13=ERROR";

struct Steps<'a> {
    setup: &'a Setup,
    cloud: &'a Cloud,
}

#[test]
#[ignore = "needs OpenStack and Debian sid's OVN; `make matrix` runs it"]
fn checks_and_statuses_hold_in_any_order_of_requests() -> Result<()> {
    let setup = Setup::start()?;
    let _healthy = [
        setup.add_web_server(2, 12, "")?,
        setup.add_web_server(3, 14, "")?,
    ];
    let (_b13, b13) = setup.add_web_server(3, 13, "")?;
    b13.set_failing(true)?;
    let steps = Steps {
        setup: &setup,
        cloud: &setup.cloud,
    };
    steps.an_ipv6_address_may_be_written_in_any_way()?;
    steps.a_member_that_is_created_disabled_gets_nothing()?;
    steps.members_that_nothing_checks_say_so()?;
    steps.a_disabled_pool_loses_and_gets_a_monitor()?;
    steps.a_listener_leaves_the_check_of_its_old_pool()?;
    steps.a_deleted_listener_leaves_no_check()?;
    steps.a_floating_ip_that_came_first_is_checked_and_leaves_no_check()?;
    setup.ensure_quiet()
}

fn http() -> Value {
    monitor(
        "HTTP",
        json!({"url_path": "/healthz", "max_retries_down": 1}),
    )
}

fn enabled(is_enabled: bool) -> Value {
    json!({"admin_state_up": is_enabled})
}

impl<'a> Steps<'a> {
    fn wait_answers(&self, vip: &str, expected: &str) -> Result<()> {
        self.setup.wait_answers(&self.cloud.client, vip, expected)
    }

    fn members(&self, ids: &[u8]) -> Result<Vec<Value>> {
        Result::from_iter(ids.iter().map(|id| member(self.cloud, *id, json!({}))))
    }

    /// A load balancer at `100.127.0.HOST` whose pool has these members and an HTTP monitor.
    fn checked(&self, host: u8, ids: &[u8]) -> Result<Balancer<'a>> {
        let pool = json!({"members": self.members(ids)?, "healthmonitor": http()});
        Balancer::create(self.cloud, PROVIDER, &format!("100.127.0.{host}"), pool)
    }

    fn an_ipv6_address_may_be_written_in_any_way(&self) -> Result<()> {
        let subnet = self.cloud.neutron().id("subnets", "blue6")?;
        let at = |id, address| {
            member(
                self.cloud,
                id,
                json!({"address": address, "subnet_id": subnet}),
            )
        };
        let members = [
            at(12, "2001:DB8:100::12")?,
            at(13, "2001:0db8:100:0:0:0:0:13")?,
        ];
        let pool = json!({"members": members, "healthmonitor": http()});
        let web = Balancer::create(self.cloud, PROVIDER, "2001:db8:d::10", pool)?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;
        self.wait_answers(&web.vip, "b12")
    }

    fn a_member_that_is_created_disabled_gets_nothing(&self) -> Result<()> {
        let members = [
            member(self.cloud, 14, enabled(false))?,
            member(self.cloud, 12, json!({}))?,
        ];
        let web = self.checked(11, &[])?;
        web.change("PUT", &web.members_path(), json!({"members": members}))?;
        web.wait_statuses("ONLINE", "b12=ONLINE b14=OFFLINE")?;
        self.wait_answers(&web.vip, "b12")
    }

    fn members_that_nothing_checks_say_so(&self) -> Result<()> {
        let web = self.checked(12, &[12, 13])?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;
        for (kind, id) in [
            ("loadbalancer", &web.id),
            ("listener", &web.listener),
            ("pool", &web.pool),
        ] {
            web.set(kind, id, enabled(false))?;
            web.wait_status(&format!("{kind}s/{id}"), "OFFLINE")?;
            for name in ["b12", "b13"] {
                web.wait_status(&web.member_path(name)?, "NO_MONITOR")?;
            }
            web.set(kind, id, enabled(true))?;
            web.wait_statuses("DEGRADED", B13_FAILED)?;
        }
        self.wait_answers(&web.vip, "b12")
    }

    fn a_disabled_pool_loses_and_gets_a_monitor(&self) -> Result<()> {
        let web = self.checked(13, &[12, 13])?;
        web.set("pool", &web.pool, enabled(false))?;
        web.delete_monitor()?;
        web.add_monitor(http())?;
        web.set("pool", &web.pool, enabled(true))?;
        web.wait_statuses("DEGRADED", B13_FAILED)?;
        self.wait_answers(&web.vip, "b12")?;
        web.set("pool", &web.pool, enabled(false))?;
        web.change("DELETE", &format!("pools/{}", web.pool), Value::Null)?;
        self.wait_no_check("100.127.0.13")
    }

    fn wait_no_check(&self, address: &str) -> Result<()> {
        wait_for("its checks to be deleted", WAIT_TIMEOUT, || {
            let checks = (self.cloud.ovn).run("ovn-nbctl list Load_Balancer_Health_Check")?;
            ensure!(!checks.contains(address), "{checks}");
            Ok(())
        })
    }

    fn a_listener_leaves_the_check_of_its_old_pool(&self) -> Result<()> {
        let web = self.checked(15, &[])?;
        let next = web.add_pool("TCP", &self.members(&[13])?)?;
        web.set(
            "listener",
            &web.listener,
            json!({"default_pool_id": next.pool}),
        )?;
        self.wait_answers(&web.vip, "b13")
    }

    fn a_deleted_listener_leaves_no_check(&self) -> Result<()> {
        let web = self.checked(16, &[12])?;
        web.set("listener", &web.listener, enabled(false))?;
        web.change(
            "DELETE",
            &format!("listeners/{}", web.listener),
            Value::Null,
        )?;
        let next = web.add_pool("TCP", &self.members(&[14])?)?;
        next.add_listener("TCP", 80)?;
        self.wait_answers(&web.vip, "b14")
    }

    fn a_floating_ip_that_came_first_is_checked_and_leaves_no_check(&self) -> Result<()> {
        let (neutron, pool) = (
            self.cloud.neutron(),
            json!({"members": self.members(&[12, 13])?}),
        );
        let web = Balancer::create(self.cloud, PROVIDER, "100.127.0.17", pool)?;
        let floating = json!({"floatingip": {
            "floating_network_id": neutron.id("networks", "public")?,
            "floating_ip_address": "203.0.113.17",
            "port_id": neutron.id("ports", &format!("ovn-lb-vip-{}", web.id))?,
        }});
        let floating = id(&neutron.call("POST", "floatingips", &floating)?["floatingip"])?;
        let wait_answers = |vip, names| self.setup.wait_answers(&self.cloud.outside, vip, names);
        wait_answers("203.0.113.17:80", "b12 b13")?;
        web.add_monitor(http())?;
        web.add_listener("TCP", 81)?;
        wait_answers("203.0.113.17:81", "b12")?;
        neutron.call("DELETE", &format!("floatingips/{floating}"), &Value::Null)?;
        self.wait_no_check("203.0.113.17")
    }
}
