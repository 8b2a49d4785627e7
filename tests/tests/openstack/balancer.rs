//! A load balancer with one listener and pool, managed by plain requests to Octavia's API.

use anyhow::{Context, Result, ensure};
use evpulse_lab::openstack::Cloud;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Balancer<'a> {
    cloud: &'a Cloud,
    pub id: String,
    pub listener: String,
    pub pool: String,
    /// Its address and port.
    pub vip: String,
}

/// `object` with the keys of `more`.
pub fn with(mut object: Value, more: Value) -> Value {
    for (key, value) in more.as_object().into_iter().flatten() {
        object[key] = value.clone();
    }
    object
}

/// A monitor that checks each second, with the keys of `more`.
pub fn monitor(kind: &str, more: Value) -> Value {
    let usual = json!({"type": kind, "delay": 1, "timeout": 1, "max_retries": 1});
    with(usual, more)
}

/// The member `bID` on port 80 in the subnet `blue`, with the keys of `more`.
pub fn member(cloud: &Cloud, id: u8, more: Value) -> Result<Value> {
    let usual = json!({
        "name": format!("b{id}"),
        "address": format!("198.18.0.{id}"),
        "protocol_port": 80,
        "subnet_id": cloud.neutron().id("subnets", "blue")?,
    });
    Ok(with(usual, more))
}

/// The request for a whole load balancer at `address`, port 80, whose pool has the keys of `pool`.
pub fn request(cloud: &Cloud, provider: &str, address: &str, pool: Value) -> Result<Value> {
    let subnet = if address.contains(':') {
        "front6"
    } else {
        "front"
    };
    let usual = json!({"name": "pool", "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT"});
    let pool = with(usual, pool);
    Ok(json!({"loadbalancer": {
        "provider": provider,
        "vip_address": address,
        "vip_subnet_id": cloud.neutron().id("subnets", subnet)?,
        "listeners": [{"protocol": pool["protocol"], "protocol_port": 80, "default_pool": pool}],
    }}))
}

pub fn id(object: &Value) -> Result<String> {
    Ok(object["id"].as_str().context("it has no id")?.to_owned())
}

impl<'a> Balancer<'a> {
    pub fn create(cloud: &'a Cloud, provider: &str, address: &str, pool: Value) -> Result<Self> {
        let request = request(cloud, provider, address, pool)?;
        let made = &cloud.octavia().call("POST", "loadbalancers", &request)?["loadbalancer"];
        let balancer = Self {
            cloud,
            id: id(made)?,
            listener: id(&made["listeners"][0])?,
            pool: id(&made["pools"][0])?,
            vip: std::net::SocketAddr::new(address.parse()?, 80).to_string(),
        };
        balancer.wait_active()?;
        Ok(balancer)
    }

    fn tree(&self) -> Result<Value> {
        let path = format!("loadbalancers/{}/status", self.id);
        Ok(self.cloud.octavia().get(&path)?["statuses"].take())
    }

    /// Waits until no part of it has a change under way.
    fn wait_active(&self) -> Result<()> {
        evpulse_lab::wait_for("it to be ACTIVE", evpulse_lab::WAIT_TIMEOUT, || {
            let tree = self.tree()?.to_string();
            ensure!(!tree.contains("PENDING"), "{tree}");
            Ok(())
        })
    }

    pub fn wait_statuses(&self, parents: &str, members: &str) -> Result<()> {
        crate::wait_statuses(|| self.tree(), parents, members)
    }

    /// Waits until the object at `path` has this operating status.
    pub fn wait_status(&self, path: &str, expected: &str) -> Result<()> {
        evpulse_lab::wait_for(expected, evpulse_lab::WAIT_TIMEOUT, || {
            let answer = self.cloud.octavia().get(path)?;
            let object = answer.as_object().and_then(|it| it.values().next());
            let is_so = object.is_some_and(|it| it["operating_status"] == expected);
            ensure!(is_so, "{answer}");
            Ok(())
        })
    }

    /// Makes a change, and waits for its end.
    pub fn change(&self, method: &str, path: &str, body: Value) -> Result<Value> {
        let answer = self.cloud.octavia().call(method, path, &body)?;
        self.wait_active().map(|()| answer)
    }

    /// Fails unless the request gets a 501 that names `cause`, and leaves OVN as it was.
    pub fn refuses(&self, method: &str, path: &str, body: Value, cause: &str) -> Result<()> {
        let list = "ovn-nbctl list Load_Balancer -- list Load_Balancer_Health_Check | sort";
        let before = (self.cloud.ovn.run(list)?, self.tree()?);
        let (status, answer) = self.cloud.octavia().request(method, path, &body)?;
        let fault = answer["faultstring"].as_str().unwrap_or_default();
        ensure!(
            status == 501 && fault.contains(cause),
            "{body} got {status} {answer}"
        );
        assert_eq!((self.cloud.ovn.run(list)?, self.tree()?), before);
        Ok(())
    }

    /// Changes a `loadbalancer`, `listener` or `pool`.
    pub fn set(&self, kind: &str, id: &str, keys: Value) -> Result<()> {
        (self.change("PUT", &format!("{kind}s/{id}"), json!({kind: keys}))).map(drop)
    }

    /// Adds a pool with no listener. The result manages that pool.
    pub fn add_pool(&self, protocol: &str, members: &[Value]) -> Result<Self> {
        let pool = json!({"pool": {
            "loadbalancer_id": self.id,
            "protocol": protocol,
            "lb_algorithm": "SOURCE_IP_PORT",
        }});
        let added = Self {
            pool: id(&self.change("POST", "pools", pool)?["pool"])?,
            ..self.clone()
        };
        for member in members {
            added.change("POST", &added.members_path(), json!({"member": member}))?;
        }
        Ok(added)
    }

    /// Adds a listener for its pool, and returns the listener's id.
    pub fn add_listener(&self, protocol: &str, port: u16) -> Result<String> {
        let listener = json!({"listener": {
            "loadbalancer_id": self.id,
            "default_pool_id": self.pool,
            "protocol": protocol,
            "protocol_port": port,
        }});
        id(&self.change("POST", "listeners", listener)?["listener"])
    }

    pub fn members_path(&self) -> String {
        format!("pools/{}/members", self.pool)
    }

    pub fn member_path(&self, name: &str) -> Result<String> {
        let members = self.members_path();
        let id = self.cloud.octavia().id(&members, name)?;
        Ok(format!("{members}/{id}"))
    }

    pub fn set_member(&self, name: &str, keys: Value) -> Result<()> {
        (self.change("PUT", &self.member_path(name)?, json!({"member": keys}))).map(drop)
    }

    /// The body of the request that gives its pool `monitor`.
    pub fn new_monitor(&self, monitor: Value) -> Value {
        json!({"healthmonitor": with(monitor, json!({"pool_id": self.pool}))})
    }

    pub fn monitor_path(&self) -> Result<String> {
        let pool = self.cloud.octavia().get(&format!("pools/{}", self.pool))?;
        let id = pool["pool"]["healthmonitor_id"].as_str();
        Ok(format!("healthmonitors/{}", id.context("it has none")?))
    }

    pub fn add_monitor(&self, monitor: Value) -> Result<()> {
        (self.change("POST", "healthmonitors", self.new_monitor(monitor))).map(drop)
    }

    pub fn set_monitor(&self, keys: Value) -> Result<()> {
        (self.change("PUT", &self.monitor_path()?, json!({"healthmonitor": keys}))).map(drop)
    }

    pub fn delete_monitor(&self) -> Result<()> {
        (self.change("DELETE", &self.monitor_path()?, Value::Null)).map(drop)
    }
}
