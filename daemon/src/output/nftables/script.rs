//! The whole table in nft's language.

use std::collections::{BTreeMap, BTreeSet};

use evpulse_engine::Family;

use super::TABLE;
use super::kernel::Parts;
use super::layout::{Endpoint, Group, Layout, Service};
use crate::config::Protocol;

pub const LEASES: &str = "leases";
pub const SERVING: &str = "serving";
pub const FALLBACK: &str = "fallback";
const FRONTENDS: &str = "frontends";
const MARKS: &str = "marks";
const INGRESS: &str = "ingress";
const BY_INTERFACE: &str = "by_interface";
const BY_MARK: &str = "by_mark";
const ERRORS: &str = "errors";

/// A rule's modulus is fixed while the count of slots is not. So a draw is tried against each
/// power of two from the group's capacity down, this often, until it hits a slot. All slots are
/// equally likely unless every try at or above their count misses: at worst 1 time in 64.
const TRIES: usize = 6;

struct Set {
    keyword: &'static str,
    declaration: String,
    /// Whether its elements follow from the config alone.
    fixed: bool,
    /// What follows each key.
    elements: BTreeMap<String, String>,
}

#[derive(Default)]
struct Chain {
    hook: Option<&'static str>,
    rules: Vec<String>,
}

#[derive(Default)]
pub struct Script {
    sets: BTreeMap<String, Set>,
    chains: BTreeMap<String, Chain>,
}

/// The expressions that a group's rules are made of.
struct Words {
    /// `ip` or `ip6`.
    ip: &'static str,
    protocol: &'static str,
    /// The zone and a dot, or nothing.
    zone: &'static str,
    destination: String,
    key: String,
}

impl Words {
    fn of(group: Group) -> Self {
        let ip = match group.family {
            Family::V4 => "ip",
            Family::V6 => "ip6",
        };
        let protocol = group.protocol.name();
        let zone = if group.scoped {
            "ct original zone . "
        } else {
            ""
        };
        let destination = format!("{ip} daddr . {protocol} dport");
        let key = format!("{zone}{destination}");
        Self {
            ip,
            protocol,
            zone,
            destination,
            key,
        }
    }
}

impl Script {
    /// Everything but the selection.
    pub fn new(layout: &Layout) -> Self {
        let mut script = Self::default();
        script.frame();
        let marked = || (layout.services.iter()).filter_map(|it| Some((it.group, it.mark?)));
        let marked_groups: BTreeSet<_> = marked().map(|(group, _)| group).collect();
        // Scoped groups sort last, and their frontends take precedence.
        for (&group, &capacity) in layout.capacity.iter().rev() {
            script.balance(group, capacity);
            if group.scoped {
                script.scope(group);
            }
            if layout.masquerade {
                script.masquerade(group);
            }
        }
        if !marked_groups.is_empty() {
            script.mark(&marked_groups, marked().map(|(_, mark)| mark));
        }
        for service in &layout.services {
            script.describe(service);
        }
        script
    }

    /// The part that stays with no frontend left. It keeps conntrack and NAT hooked into the
    /// namespace, which the connections of removed frontends need.
    fn frame(&mut self) {
        let balance = "jump balance";
        self.hook(
            "nat_prerouting",
            "nat hook prerouting priority -100",
            balance,
        );
        self.hook("nat_output", "nat hook output priority -100", balance);
        self.chains.entry("balance".into()).or_default();
        let guard = "ct state != { established, related } jump guard";
        self.hook(
            "guard_prerouting",
            "filter hook prerouting priority -90",
            guard,
        );
        self.hook("guard_output", "filter hook output priority -90", guard);
        // A backend may be another pool's frontend.
        self.rule("guard", "ct status dnat return".into());
    }

    fn balance(&mut self, group: Group, capacity: usize) {
        let Words {
            ip,
            protocol,
            destination,
            key,
            ..
        } = Words::of(group);
        let [frontends, leases, serving, fallback] =
            [FRONTENDS, LEASES, SERVING, FALLBACK].map(|part| group.name(part));
        self.declare("set", &frontends, key.clone(), true);
        self.declare("set", &leases, format!("{key}; flags timeout"), false);
        // Before Linux 6.17, a lookup that races with a commit can miss both the old element and
        // the new. So whatever is rewritten in service is looked up twice.
        for _ in 0..2 {
            self.rule("balance", format!("{key} @{leases} goto {serving}"));
        }
        self.rule("balance", format!("{key} @{frontends} goto {fallback}"));
        for map in [serving, fallback] {
            let draw = |modulus: usize| format!("{key} . numgen random mod {modulus}");
            self.declare("map", &map, format!("{} : {destination}", draw(1)), false);
            for modulus in (0..=capacity.ilog2()).rev().map(|power| 1 << power) {
                for _ in 0..if modulus == 1 { 2 } else { TRIES } {
                    self.rule(&map, format!("dnat {ip} to {} map @{map}", draw(modulus)));
                }
            }
        }
        // A reset for a stray packet could end the live connection that it belongs to. Such a
        // packet has no zone, so a scoped one is known by its interface.
        if group.scoped {
            // Linux 6.1 cannot test for a key in a map, so this repeats the keys of one.
            let scoped = group.name(INGRESS);
            self.declare("set", &scoped, format!("iifname . {destination}"), true);
            for side in ["iifname", "oifname"] {
                let stray = "ct state { invalid, untracked }";
                self.rule(
                    "guard",
                    format!("{stray} {side} . {destination} @{scoped} drop"),
                );
            }
        } else {
            self.rule("guard", format!("ct state invalid {key} @{frontends} drop"));
        }
        let refusal = match group.protocol {
            Protocol::Tcp => "reject with tcp reset",
            Protocol::Udp => "reject",
        };
        self.rule(
            "guard",
            format!("meta l4proto {protocol} {key} @{frontends} {refusal}"),
        );
    }

    /// Only the original direction gets the zone. NAT keeps reply tuples unique across zones, so
    /// a reply finds its connection on whichever interface it arrives.
    fn scope(&mut self, group: Group) {
        let Words {
            ip, destination, ..
        } = Words::of(group);
        let errors = match group.family {
            Family::V4 => "icmp type { destination-unreachable, time-exceeded }",
            Family::V6 => "icmpv6 type { destination-unreachable, packet-too-big, time-exceeded }",
        };
        let by_interface = format!("iifname . {destination}");
        let by_mark = format!("meta mark . {destination}");
        let by_address = format!("iifname . {ip} daddr");
        let set_zone =
            |key: &str, map| format!("ct original zone set {key} map @{}", group.name(map));
        let hook = "filter hook prerouting priority -310";
        self.hook(
            "scope_prerouting",
            hook,
            &set_zone(&by_interface, BY_INTERFACE),
        );
        // Path MTU discovery needs errors about our replies to find the connection too.
        self.rule(
            "scope_prerouting",
            format!("{errors} {}", set_zone(&by_address, ERRORS)),
        );
        // The first zone that a packet is given stays.
        let hook = "filter hook output priority -310";
        self.hook("scope_output", hook, &set_zone(&by_mark, BY_MARK));
        self.rule(
            "scope_output",
            set_zone(&format!("oifname . {destination}"), BY_INTERFACE),
        );
        for (map, key) in [
            (BY_INTERFACE, by_interface),
            (BY_MARK, by_mark),
            (ERRORS, by_address),
        ] {
            self.declare("map", &group.name(map), format!("{key} : ct zone"), true);
        }
    }

    fn masquerade(&mut self, group: Group) {
        let Words {
            ip, protocol, zone, ..
        } = Words::of(group);
        let original = format!("{zone}ct original {ip} daddr . ct original proto-dst");
        let frontends = group.name(FRONTENDS);
        self.hook(
            "nat_postrouting",
            "nat hook postrouting priority 100",
            &format!("meta l4proto {protocol} ct status dnat {original} @{frontends} masquerade"),
        );
    }

    /// The connection keeps its tenant's mark, and lends it to each packet while that is routed.
    fn mark(&mut self, groups: &BTreeSet<Group>, marks: impl Iterator<Item = u32>) {
        for &group in groups {
            let (key, map) = (Words::of(group).key, group.name(MARKS));
            self.declare("map", &map, format!("{key} : ct mark"), true);
            self.rule("mark_packet", format!("ct mark set {key} map @{map}"));
        }
        self.declare("set", MARKS, "ct mark".into(), true);
        for mark in marks {
            self.element(MARKS, mark.to_string(), String::new());
        }
        let ours = format!("ct mark @{MARKS}");
        self.rule("mark_packet", format!("{ours} meta mark set ct mark"));
        let jump = "jump mark_packet";
        self.hook(
            "mark_prerouting",
            "filter hook prerouting priority -140",
            jump,
        );
        // Not a route chain, since the tenant's table need have no route to the frontend: NAT
        // routes the packet again once it is addressed to the backend.
        let rule = format!("ct direction original {jump}");
        self.hook("mark_output", "filter hook output priority -140", &rule);
        let rule = format!("ct direction reply {jump}");
        self.hook("mark_replies", "route hook output priority -140", &rule);
        // VXLAN routes the outer packet by the inner one's mark, which would send it to the tenant.
        let rule = format!("{ours} meta mark set 0");
        self.hook("unmark", "filter hook postrouting priority 110", &rule);
    }

    fn describe(&mut self, service: &Service) {
        let name = |part| service.group.name(part);
        for frontend in &service.frontends {
            let comment = format!(" comment \"{}\"", service.comment);
            self.element(&name(FRONTENDS), frontend.to_string(), comment);
            if let Some(mark) = service.mark {
                self.element(&name(MARKS), frontend.to_string(), format!(" : {mark}"));
            }
            let Some(zone) = frontend.zone else { continue };
            let (to, ip) = (Endpoint::plain(frontend.address), frontend.address.ip());
            let zone = format!(" : {zone}");
            for interface in &service.ingress {
                let key = format!("\"{interface}\" . {to}");
                self.element(&name(INGRESS), key.clone(), String::new());
                self.element(&name(BY_INTERFACE), key, zone.clone());
                self.element(
                    &name(ERRORS),
                    format!("\"{interface}\" . {ip}"),
                    zone.clone(),
                );
            }
            if let Some(mark) = service.mark {
                self.element(&name(BY_MARK), format!("{mark} . {to}"), zone);
            }
        }
    }

    fn declare(&mut self, keyword: &'static str, name: &str, declaration: String, fixed: bool) {
        let elements = BTreeMap::new();
        self.sets.insert(
            name.into(),
            Set {
                keyword,
                declaration,
                fixed,
                elements,
            },
        );
    }

    /// Adds `key`, followed by `rest`, unless the set has that key already.
    pub fn element(&mut self, set: &str, key: String, rest: String) {
        if let Some(set) = self.sets.get_mut(set) {
            set.elements.entry(key).or_insert(rest);
        }
    }

    fn rule(&mut self, chain: &str, rule: String) {
        self.chains
            .entry(chain.into())
            .or_default()
            .rules
            .push(rule);
    }

    fn hook(&mut self, chain: &str, hook: &'static str, rule: &str) {
        self.chains.entry(chain.into()).or_default().hook = Some(hook);
        self.rule(chain, rule.into());
    }

    pub fn rule_count(&self) -> usize {
        self.chains.values().map(|chain| chain.rules.len()).sum()
    }

    /// The name and size of each set that the selection does not change.
    pub fn fixed_sets(&self) -> impl Iterator<Item = (&str, usize)> {
        let fixed = self.sets.iter().filter(|(_, set)| set.fixed);
        fixed.map(|(name, set)| (name.as_str(), set.elements.len()))
    }

    /// A transaction that refills the `existing` table. Its hooks and sets stay, so a packet that
    /// is under way during the commit cannot slip between an old chain and a new one.
    pub fn refill(&self, existing: &Parts) -> String {
        let mut text = format!("flush table inet {TABLE}\n");
        // By handle, because others chose the names of these.
        for (name, handle) in &existing.sets {
            text += &match self.sets.get(name) {
                Some(set) => format!("flush {} inet {TABLE} {name}\n", set.keyword),
                None => format!("delete set inet {TABLE} handle {handle}\n"),
            };
        }
        for (name, handle) in &existing.chains {
            if !self.chains.contains_key(name) {
                text += &format!("delete chain inet {TABLE} handle {handle}\n");
            }
        }
        text + &self.table()
    }

    /// A transaction that replaces the table, whatever it holds.
    pub fn replace(&self) -> String {
        format!("add table inet {TABLE}\ndelete table inet {TABLE}\n") + &self.table()
    }

    fn table(&self) -> String {
        let mut text = format!("table inet {TABLE} {{\n");
        for (name, set) in &self.sets {
            text += &format!("{} {name} {{\ntypeof {}\n", set.keyword, set.declaration);
            if !set.elements.is_empty() {
                text += "elements = {\n";
                for (key, rest) in &set.elements {
                    text.extend([key, rest, ",\n"]);
                }
                text += "}\n";
            }
            text += "}\n";
        }
        for (name, chain) in &self.chains {
            text += &format!("chain {name} {{\n");
            if let Some(hook) = chain.hook {
                text += &format!("type {hook}; policy accept\n");
            }
            text += &(chain.rules.join("\n") + "\n}\n");
        }
        text + "}\n"
    }
}
