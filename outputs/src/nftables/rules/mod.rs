//! The sets and rules of one copy, in nft's language.

mod announced;
mod choose;
mod vrf;

use std::collections::BTreeMap;

use evpulse_engine::vip::VIP_MAC_PREFIX;
use evpulse_engine::{Family, Protocol};

use super::sets::{Group, Part, SetId, TableCopy};
use super::shape::{Feature, Shape};

/// A backend counts as in use for as long as conntrack, by default, keeps an idle connection.
const IN_USE_OPTIONS: &str = "flags dynamic, timeout; timeout 5d; gc-interval 10m";

/// The timeout outlasts the longest pause between a client's SYNs. The size keeps reading cheap.
const RETRIED_OPTIONS: &str = "size 1024; flags dynamic, timeout; timeout 2m; gc-interval 10s";

/// A chain that the kernel calls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hook {
    pub chain: &'static str,
    pub definition: &'static str,
}

const fn hook(chain: &'static str, definition: &'static str) -> Hook {
    Hook { chain, definition }
}

const NAT_PREROUTING: Hook = hook("nat_prerouting", "nat hook prerouting priority -100");
const NAT_OUTPUT: Hook = hook("nat_output", "nat hook output priority -100");
const NAT_POSTROUTING: Hook = hook("nat_postrouting", "nat hook postrouting priority 100");
const GUARD_PREROUTING: Hook = hook("guard_prerouting", "filter hook prerouting priority -90");
const GUARD_OUTPUT: Hook = hook("guard_output", "filter hook output priority -90");
const SCOPE_PREROUTING: Hook = hook("scope_prerouting", "filter hook prerouting priority -310");
const SCOPE_OUTPUT: Hook = hook("scope_output", "filter hook output priority -310");
const MARK_PREROUTING: Hook = hook("mark_prerouting", "filter hook prerouting priority -140");
const MARK_OUTPUT: Hook = hook("mark_output", "filter hook output priority -140");
const MARK_REPLIES: Hook = hook("mark_replies", "route hook output priority -140");
const UNMARK: Hook = hook("unmark", "filter hook postrouting priority 110");

pub struct Rules {
    pub copy: TableCopy,
    /// Each set's declaration.
    pub sets: BTreeMap<SetId, String>,
    /// The copy's own chains, and its rules in the chains that all copies share.
    pub chains: BTreeMap<String, Vec<String>>,
    pub hooks: BTreeMap<Hook, Vec<String>>,
}

/// The expressions that a group's rules are made of.
struct RuleExpressions {
    /// `ip` or `ip6`.
    ip: &'static str,
    protocol: &'static str,
    destination: String,
    key: String,
    /// The key of a packet that has been translated.
    original_key: String,
    /// Tells a packet that begins a connection from the others, where the protocol can.
    attempt: &'static str,
    refusal: &'static str,
}

impl RuleExpressions {
    fn of(group: Group) -> Self {
        let ip = match group.family {
            Family::V4 => "ip",
            Family::V6 => "ip6",
        };
        let protocol = group.protocol.word();
        let zone = if group.scoped {
            "ct original zone . "
        } else {
            ""
        };
        let destination = format!("{ip} daddr . {protocol} dport");
        let key = format!("{zone}{destination}");
        Self {
            original_key: format!("{zone}ct original {ip} daddr . ct original proto-dst"),
            attempt: match group.protocol {
                Protocol::Tcp => "tcp flags syn ",
                Protocol::Udp => "",
            },
            refusal: match group.protocol {
                Protocol::Tcp => "reject with tcp reset",
                Protocol::Udp => "reject",
            },
            ip,
            protocol,
            destination,
            key,
        }
    }
}

impl Rules {
    pub fn new(copy: TableCopy, shape: &Shape) -> Self {
        let mut rules = Self {
            copy,
            sets: BTreeMap::new(),
            chains: BTreeMap::new(),
            hooks: BTreeMap::new(),
        };
        rules.note_retries();
        for &group in shape.depths.keys() {
            if group.protocol == Protocol::Tcp {
                rules.track(group);
            }
        }
        rules.frame();
        // Scoped groups sort last, and their frontends take precedence.
        for &group in shape.depths.keys().rev() {
            rules.balance(group, shape);
            if shape.has(group, Feature::Announced) {
                rules.guard_announced(group, shape.has(group, Feature::Vrf));
            }
            rules.guard(group, shape.has(group, Feature::Vrf));
            if group.scoped {
                rules.scope(group);
            }
            if shape.has(group, Feature::Vrf) {
                rules.keep_in_vrf(group);
            }
            rules.translate_source(group, shape);
        }
        let marked = shape.features.iter().filter(|it| it.1 == Feature::Mark);
        let marked: Vec<_> = marked.map(|it| it.0).collect();
        if !marked.is_empty() {
            rules.mark(marked);
        }
        if shape.features.iter().any(|it| it.1 == Feature::BridgedVip) {
            rules.pass_frames_for_holders();
        }
        rules
    }

    /// With bridge netfilter on, frames that are only bridged come through prerouting too. One that
    /// still has a VIP's MAC is for another host, since the holder has readdressed its own.
    fn pass_frames_for_holders(&mut self) {
        let pass = format!("@ll,0,16 {:#x} accept", u16::from_be_bytes(VIP_MAC_PREFIX));
        for (hook, rules) in &mut self.hooks {
            if hook.definition.contains("prerouting") {
                rules.insert(0, pass.clone());
            }
        }
    }

    /// The part that stays with no frontend left. It keeps conntrack and NAT hooked into the
    /// namespace, which the connections of removed frontends need.
    fn frame(&mut self) {
        let [balance, guard] = ["balance", "guard"].map(|it| self.copy.name(it));
        for hook in [NAT_PREROUTING, NAT_OUTPUT] {
            self.hook(hook, format!("jump {balance}"));
        }
        self.chains.entry(balance).or_default();
        for hook in [GUARD_PREROUTING, GUARD_OUTPUT] {
            self.hook(
                hook,
                format!("ct state != {{ established, related }} jump {guard}"),
            );
        }
        // A backend may be another pool's frontend.
        self.rule("guard", "ct status dnat return".into());
    }

    /// Notes where unanswered SYNs go: a repeated one finds its entry confirmed, and still new. It
    /// takes any destination, since that may yet become a frontend.
    fn note_retries(&mut self) {
        let jump = format!("jump {}", self.copy.name("note_retry"));
        let is_retry = "ct state new ct status confirmed tcp flags syn";
        self.rule("guard", format!("{is_retry} {jump}"));
        for (family, ip, name) in [(Family::V4, "ip", "ipv4"), (Family::V6, "ip6", "ipv6")] {
            let type_of = format!("{ip} daddr . tcp dport; {RETRIED_OPTIONS}");
            let set = self.declare(SetId::Retried(family), &type_of);
            let key = format!("ct original {ip} daddr . ct original proto-dst");
            self.rule(
                "note_retry",
                format!("meta nfproto {name} meta l4proto tcp update @{set} {{ {key} }} return"),
            );
        }
        // An update that finds its set full ends the rule before the `return`.
        let type_of = format!("meta l4proto; {RETRIED_OPTIONS}");
        let set = self.declare(SetId::RetriedOverflow, &type_of);
        self.rule("note_retry", format!("update @{set} {{ meta l4proto }}"));
    }

    /// Prepares conntrack's part in a TCP connection that has just been translated.
    fn track(&mut self, group: Group) {
        let RuleExpressions {
            ip,
            destination,
            original_key,
            ..
        } = RuleExpressions::of(group);
        let (chain, frontends) = (group.name("track"), SetId::Of(group, Part::Frontends));
        let (jump, frontends) = (self.copy.name(&chain), self.set(frontends));
        self.rule(
            "guard",
            format!("meta l4proto tcp ct status dnat {original_key} @{frontends} jump {jump}"),
        );
        let in_use = SetId::BackendsInUse(group.family);
        let is_first_of_family = !self.sets.contains_key(&in_use);
        let in_use = self.declare(in_use, &format!("{destination}; {IN_USE_OPTIONS}"));
        self.rule(&chain, format!("update @{in_use} {{ {destination} }}"));
        // A reply that conntrack finds outside the window is not translated back, and would draw a
        // reset that ends its connection. With SYN, FIN or RST, a packet is also invalid when it has
        // no entry, as in a connection that only replies through this host; those must pass.
        if is_first_of_family {
            let stray = "ct state invalid tcp flags & (syn | fin | rst) == 0";
            self.rule(
                "guard",
                format!("{stray} {ip} saddr . tcp sport @{in_use} drop"),
            );
        }
    }

    /// Refuses what is for a frontend and was not translated.
    fn guard(&mut self, group: Group, has_vrf: bool) {
        let RuleExpressions {
            protocol,
            destination,
            key,
            attempt,
            refusal,
            ..
        } = RuleExpressions::of(group);
        let frontends = self.set(SetId::Of(group, Part::Frontends));
        // A reset for a stray packet could end the live connection that it belongs to. Such a
        // packet has no zone, so a scoped one is known by its interface.
        if group.scoped {
            // Linux 6.1 cannot test for a key in a map, so this repeats the keys of one.
            let ingress = SetId::Of(group, Part::Ingress);
            let ingress = self.declare(ingress, &format!("iifname . {destination}"));
            for side in ["iifname", "oifname"] {
                let stray = "ct state { invalid, untracked }";
                self.rule(
                    "guard",
                    format!("{stray} {side} . {destination} @{ingress} drop"),
                );
            }
        } else {
            self.rule("guard", format!("ct state invalid {key} @{frontends} drop"));
        }
        // Its entry is from before the frontend, and is about to be swept. The next retry is served.
        self.rule(
            "guard",
            format!("ct status confirmed {attempt}{key} @{frontends} drop"),
        );
        if has_vrf {
            self.guard_vrf(group);
        }
        self.rule(
            "guard",
            format!("meta l4proto {protocol} {key} @{frontends} {refusal}"),
        );
    }

    /// Only the original direction gets the zone. NAT keeps reply tuples unique across zones, so
    /// a reply finds its connection on whichever interface it arrives.
    fn scope(&mut self, group: Group) {
        let RuleExpressions {
            ip, destination, ..
        } = RuleExpressions::of(group);
        let errors = match group.family {
            Family::V4 => "icmp type { destination-unreachable, time-exceeded }",
            Family::V6 => "icmpv6 type { destination-unreachable, packet-too-big, time-exceeded }",
        };
        let mut set_zone = |part, key: String| {
            let map = self.declare(SetId::Of(group, part), &format!("{key} : ct zone"));
            format!("ct original zone set {key} map @{map}")
        };
        let by_interface = set_zone(Part::ZoneByInterface, format!("iifname . {destination}"));
        let by_address = set_zone(Part::ZoneOfErrors, format!("iifname . {ip} daddr"));
        let by_mark = set_zone(Part::ZoneByMark, format!("meta mark . {destination}"));
        // The first zone that a packet is given stays.
        self.hook(SCOPE_OUTPUT, by_mark);
        self.hook(SCOPE_OUTPUT, by_interface.replace("iifname", "oifname"));
        self.hook(SCOPE_PREROUTING, by_interface);
        // Path MTU discovery needs errors about our replies to find the connection too.
        self.hook(SCOPE_PREROUTING, format!("{errors} {by_address}"));
    }

    /// By default the kernel keeps the client's port if it is free. Two clients with the same port
    /// could then both be given it, on two cores, and the second packet would be dropped.
    fn translate_source(&mut self, group: Group, shape: &Shape) {
        let RuleExpressions {
            ip,
            protocol,
            key,
            original_key,
            ..
        } = RuleExpressions::of(group);
        let frontends = self.set(SetId::Of(group, Part::Frontends));
        let ours = format!("meta l4proto {protocol} ct status dnat {original_key} @{frontends}");
        if shape.has(group, Feature::Snat) {
            let map = self.declare(SetId::Of(group, Part::Snat), &format!("{key} : {ip} saddr"));
            self.hook(
                NAT_POSTROUTING,
                format!("{ours} snat {ip} to {original_key} map @{map} fully-random"),
            );
        }
        let unscoped = Group {
            scoped: false,
            ..group
        };
        if shape.masquerade {
            self.hook(NAT_POSTROUTING, format!("{ours} masquerade fully-random"));
        } else if group.scoped && shape.has(unscoped, Feature::Snat) {
            // The keys of that map have no zone, so it could hold another tenant's address for this.
            self.hook(NAT_POSTROUTING, format!("{ours} accept"));
        }
    }

    /// The connection keeps its tenant's mark, and lends it to each packet while that is routed.
    fn mark(&mut self, groups: Vec<Group>) {
        for group in groups {
            let key = RuleExpressions::of(group).key;
            let map = self.declare(SetId::Of(group, Part::Marks), &format!("{key} : ct mark"));
            self.rule("mark_packet", format!("ct mark set {key} map @{map}"));
        }
        let ours = format!("ct mark @{}", self.declare(SetId::Marks, "ct mark"));
        self.rule("mark_packet", format!("{ours} meta mark set ct mark"));
        let jump = format!("jump {}", self.copy.name("mark_packet"));
        // Not a route chain, since the tenant's table need have no route to the frontend: NAT
        // routes the packet again once it is addressed to the backend.
        self.hook(MARK_OUTPUT, format!("ct direction original {jump}"));
        self.hook(MARK_REPLIES, format!("ct direction reply {jump}"));
        self.hook(MARK_PREROUTING, jump);
        // VXLAN routes the outer packet by the inner one's mark, which would send it to the tenant.
        self.hook(UNMARK, format!("{ours} meta mark set 0"));
    }

    pub fn set(&self, id: SetId) -> String {
        match id.is_filled_by_kernel() {
            true => id.name(),
            false => self.copy.name(&id.name()),
        }
    }

    /// Gives the set's name. It is a map if its type has a colon.
    fn declare(&mut self, id: SetId, type_of: &str) -> String {
        let keyword = if type_of.contains(" : ") {
            "map"
        } else {
            "set"
        };
        let declaration = format!("{keyword} {} {{\ntypeof {type_of}\n}}\n", self.set(id));
        self.sets.insert(id, declaration);
        self.set(id)
    }

    fn rule(&mut self, chain: &str, rule: String) {
        self.chains
            .entry(self.copy.name(chain))
            .or_default()
            .push(rule);
    }

    fn hook(&mut self, hook: Hook, rule: String) {
        self.hooks.entry(hook).or_default().push(rule);
    }

    pub fn count(&self) -> usize {
        self.chains
            .values()
            .chain(self.hooks.values())
            .map(Vec::len)
            .sum()
    }
}
