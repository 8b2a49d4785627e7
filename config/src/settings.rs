//! The keys and sections that concern the whole host.

use std::net::SocketAddr;
use std::time::Duration;

use evpulse_engine::{DataplaneSettings, XdpMode};
use serde::Serialize;

use crate::error::{Fault, quoted};
use crate::fleet::Fleet;
use crate::limits::MAX_RESTART_GRACE;
use crate::model::{HostSettings, Http};
use crate::outputs::Outputs;
use crate::ovn::Ovn;
use crate::table::Table;
use crate::tenant::TenantSpec;
use crate::tls::TlsSections;
use crate::{duration, fleet, outputs, ovn, tls, value};

const VERSION: u32 = 1;
const DEFAULT_RESTART_GRACE: Duration = Duration::from_secs(30);
const XDP_MODES: &[(&str, XdpMode)] = &[
    ("auto", XdpMode::Auto),
    ("native", XdpMode::Native),
    ("generic", XdpMode::Generic),
    ("off", XdpMode::Off),
];

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Settings {
    version: u32,
    pub name: String,
    #[serde(with = "duration")]
    pub restart_grace: Duration,
    pub dataplane: DataplaneSettings,
    pub http: Http,
    #[serde(skip_serializing_if = "TlsSections::is_empty")]
    pub tls: TlsSections,
    pub output: Outputs,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ovn: Vec<Ovn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fleet: Option<Fleet>,
}

impl Settings {
    /// `tenant` finds a tenant by its name.
    pub fn on_host<'a>(&self, tenant: impl Fn(&str) -> Option<&'a TenantSpec>) -> HostSettings {
        let mut ovn = self.ovn.clone();
        for section in &mut ovn {
            let own = tenant(&section.tenant)
                .into_iter()
                .flat_map(TenantSpec::own_addresses);
            section.reserved = own.map(|it| it.ip).collect();
            section.tls_sections = self.tls.keys().cloned().collect();
        }
        HostSettings {
            tls: (self.tls.iter())
                .map(|(name, section)| (name.clone(), section.profile.clone()))
                .collect(),
            name: self.name.clone(),
            restart_grace: self.restart_grace,
            dataplane: self.dataplane.clone(),
            http: self.http.clone(),
            outputs: self.output.clone(),
            ovn,
            fleet: self.fleet.clone(),
        }
    }

    pub fn read(top: &mut Table<'_>) -> Self {
        read_version(top);
        let grace = duration::within(Duration::ZERO..=MAX_RESTART_GRACE);
        Self {
            version: VERSION,
            name: top.get("name", value::name).unwrap_or_else(hostname),
            restart_grace: top
                .get("restart_grace", grace)
                .unwrap_or(DEFAULT_RESTART_GRACE),
            dataplane: top.table("dataplane", read_dataplane).unwrap_or_default(),
            http: top.table("http", read_http).unwrap_or_default(),
            output: top.table("output", outputs::read).unwrap_or_default(),
            ovn: ovn::read(top),
            fleet: top.table("fleet", fleet::read),
            tls: tls::read(top),
        }
    }
}

pub(crate) fn read_version(top: &mut Table<'_>) {
    top.get("version", |value| {
        match value::integer(0..=u32::MAX)(value)? {
            VERSION => Ok(()),
            other => Err(Fault::new(format!(
                "this evpulse reads version {VERSION}, not {other}"
            ))),
        }
    });
}

fn hostname() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}

fn read_dataplane(table: &mut Table<'_>) -> Option<DataplaneSettings> {
    let default = DataplaneSettings::default();
    let interfaces = table.set("interfaces", value::interface);
    let xdp_mode = table.get("xdp_mode", value::keyword(XDP_MODES));
    let xdp_tx = table.get("xdp_tx", value::flag);
    let zero_copy = table.get("zero_copy", |value| match (value::flag(value)?, xdp_mode) {
        (true, Some(XdpMode::Generic | XdpMode::Off)) => {
            Err(Fault::new("it needs native XDP").help("set xdp_mode to \"native\" or \"auto\""))
        }
        (flag, _) => Ok(flag),
    });
    let max_rate = table.get("max_rate", value::integer(1..=u32::MAX));
    Some(DataplaneSettings {
        interfaces: interfaces.into_iter().map(|name| name.value).collect(),
        xdp_mode: xdp_mode.unwrap_or(default.xdp_mode),
        xdp_tx: xdp_tx.unwrap_or(default.xdp_tx),
        zero_copy: zero_copy.unwrap_or(default.zero_copy),
        max_rate: max_rate.unwrap_or(default.max_rate),
    })
}

fn read_http(table: &mut Table<'_>) -> Option<Http> {
    let listen = table.get("listen", |value| {
        const EXAMPLE: &str = "an address and port like \"127.0.0.1:9750\" or \"[::]:9750\"";
        let text = value::text(value, EXAMPLE)?;
        let address = text.parse().ok().filter(|it: &SocketAddr| it.port() != 0);
        address.ok_or_else(|| Fault::new(format!("{} is not {EXAMPLE}", quoted(&text))))
    });
    Some(Http { listen })
}
