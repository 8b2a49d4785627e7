//! The rules for the frontends of pools with `announce`, which other hosts may serve while this one
//! cannot.
//!
//! A packet that was not translated is routed as it would be without the table, and is refused only if
//! that brings it to this host. So the kernel alone decides, by the address's lifetime. A `fib`
//! expression could not: Linux 6.1 looks an IPv4 address's type up outside the packet's VRF, or on one
//! device only.

use evpulse_engine::Protocol;

use super::{Hook, RuleExpressions, Rules, hook};
use crate::nftables::sets::{Group, Part, SetId};

/// Ahead of `inet evpulse_vips`, which would drop the packet.
const GUARD_INPUT: Hook = hook("guard_input", "filter hook input priority -90");
const GUARD_LOCAL: &str = "guard_local";

/// The timeout is shorter than the pause before a SYN is repeated.
const OWN_ATTEMPTS_TYPE: &str = "ct id; size 65535; flags dynamic, timeout; timeout 500ms";

impl Rules {
    /// A connection that was routed on has no lasting conntrack entry if its replies take another way.
    /// Its later packets then look new, and must not draw a backend.
    pub(super) fn pass_connections_under_way(&mut self, group: Group, chain: &str) {
        if group.protocol == Protocol::Tcp {
            let key = RuleExpressions::of(group).key;
            let announced = self.set(SetId::Of(group, Part::Announced));
            let rule = format!("tcp flags & syn == 0 {key} @{announced} accept");
            self.rule(chain, rule);
        }
    }

    /// Takes the announced frontends from the rules of [`Self::guard`], which must follow, and has
    /// their like in the input hook.
    pub(super) fn guard_announced(&mut self, group: Group, has_vrf: bool) {
        let RuleExpressions {
            protocol,
            destination,
            key,
            attempt,
            refusal,
            ..
        } = RuleExpressions::of(group);
        let announced = self.declare(SetId::Of(group, Part::Announced), &key);
        let ours = format!("{key} @{announced}");
        // The host's own first packet is confirmed by the time it comes back in, as only a retry is
        // otherwise. Outside a VRF the guard can take it on its way out, since that is `lo`.
        let mut is_retry = format!("ct status confirmed {attempt}{ours}");
        if has_vrf {
            let own = self.declare(SetId::OwnAttempts, OWN_ATTEMPTS_TYPE);
            let is_first = "oifkind \"vrf\" ct status & confirmed == 0";
            let note = format!("meta {is_first} {ours} update @{own} {{ ct id }}");
            self.rule("guard", note);
            is_retry += &format!(" ct id != @{own}");
        }
        self.rule("guard", format!("{ours} oifname != \"lo\" return"));

        if !self.hooks.contains_key(&GUARD_INPUT) {
            let jump = format!("jump {}", self.copy.name(GUARD_LOCAL));
            let rule = format!("ct state != {{ established, related }} {jump}");
            self.hook(GUARD_INPUT, rule);
            self.rule(GUARD_LOCAL, "ct status dnat return".into());
        }
        let stray = if group.scoped {
            let key = format!("iifname . {destination}");
            let ingress = self.declare(SetId::Of(group, Part::AnnouncedIngress), &key);
            format!("ct state {{ invalid, untracked }} {key} @{ingress}")
        } else {
            format!("ct state invalid {ours}")
        };
        for rule in [
            format!("{stray} drop"),
            format!("{is_retry} drop"),
            format!("meta l4proto {protocol} {ours} {refusal}"),
        ] {
            self.rule(GUARD_LOCAL, rule);
        }
    }
}
