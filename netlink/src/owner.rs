//! The names by which a daemon knows its own ports, after a restart too.

use std::sync::Arc;

use evpulse_engine::Vni;

use crate::wire::{Device, Kind};

pub(crate) const NAME_PREFIX: &str = "evp";
const ALIAS_PREFIX: &str = "evpulse ";
/// An alias holds 255 bytes.
const MAX_OWNER: usize = 255 - ALIAS_PREFIX.len();

/// The name of a VNI's monitor port.
pub fn port_name(vni: Vni) -> String {
    format!("{NAME_PREFIX}{vni}")
}

/// One daemon, as the alias of its monitor ports names it.
#[derive(Clone)]
pub(crate) struct Owner(Arc<str>);

impl Owner {
    pub fn new(name: &str) -> Self {
        // Paths differ most at their ends.
        let tail = &name[name.ceil_char_boundary(name.len().saturating_sub(MAX_OWNER))..];
        Self(format!("{ALIAS_PREFIX}{tail}").into())
    }

    pub fn alias(&self) -> &str {
        &self.0
    }

    /// A tap has no mark until it has joined, and a killed daemon can leave one so.
    pub fn may_take(&self, device: &Device) -> bool {
        let is_new = device.kind == Kind::Tun && device.alias.is_empty() && device.master.is_none();
        is_new || self.owns(device)
    }

    pub fn owns(&self, device: &Device) -> bool {
        device.alias == *self.0 && monitored_vni(device).is_some()
    }
}

/// The name of the daemon that made this monitor port.
pub(crate) fn owner_name(device: &Device) -> Option<&str> {
    device.alias.strip_prefix(ALIAS_PREFIX)
}

/// The VNI whose monitor port this is, whichever daemon made it.
pub(crate) fn monitored_vni(device: &Device) -> Option<Vni> {
    let number = device.name.strip_prefix(NAME_PREFIX)?.parse().ok()?;
    let marked = owner_name(device).is_some();
    Vni::new(number).ok().filter(|_| marked)
}
