//! The rules that keep the packets of a VRF's frontends in that VRF.

use evpulse_engine::Protocol;

use super::{Hook, RuleExpressions, Rules, hook};
use crate::nftables::sets::{Group, Part, SetId};

/// The kernel calls it only for what no earlier NAT chain has translated.
const READDRESS: Hook = hook("vrf_readdress", "nat hook prerouting priority -99");
const REFUSE_INPUT: Hook = hook("vrf_refuse_input", "filter hook input priority -310");
const REFUSE_FORWARD: Hook = hook("vrf_refuse_forward", "filter hook forward priority -310");
const CONFINE: Hook = hook("vrf_confine", "filter hook postrouting priority 90");

impl Rules {
    /// Before a packet is routed, the kernel answers a `reject` by the main table. Afterwards it uses
    /// the VRF, but there a frontend need have no route. So a packet with no backend is addressed to
    /// port 0 of something that has one, and is refused once it is routed. NAT gives the refusal the
    /// frontend's address.
    pub(super) fn keep_in_vrf(&mut self, group: Group) {
        let RuleExpressions {
            ip,
            protocol,
            key,
            original_key,
            refusal,
            ..
        } = RuleExpressions::of(group);
        let frontends = self.declare(SetId::Of(group, Part::VrfFrontends), &key);
        let gateways = self.declare(SetId::Of(group, Part::VrfGateways), "iifname");
        // The sender always has a route. But a neighbour would be sent an ICMP redirect first, which
        // uses up its rate limit, so its packet goes to the interface's own address.
        for target in [
            format!("iifname @{gateways} redirect to : 0"),
            format!("dnat {ip} to {ip} saddr : 0"),
        ] {
            self.hook(READDRESS, format!("{key} @{frontends} {target}"));
        }
        // With bridge netfilter on, a reset goes straight to the bridge port and not through NAT.
        let restore = match group.protocol {
            Protocol::Tcp => {
                format!(
                    "{ip} daddr set ct original {ip} daddr tcp dport set ct original proto-dst "
                )
            }
            Protocol::Udp => String::new(),
        };
        let refused = format!("{protocol} dport 0 ct status dnat {original_key} @{frontends}");
        for hook in [REFUSE_INPUT, REFUSE_FORWARD] {
            self.hook(hook, format!("{refused} {restore}{refusal}"));
        }

        // A lookup that finds nothing in a VRF's table goes on to the main one. This key has no
        // port, so that it also fits the ICMP errors about a connection.
        let zone = "ct original zone";
        let addresses = SetId::Of(group, Part::VrfAddresses);
        let addresses = self.declare(addresses, &format!("{zone} . {ip} daddr"));
        let egress = SetId::Of(group, Part::VrfEgress);
        let egress = self.declare(egress, &format!("{zone} . oifname"));
        let ours = format!("ct status dnat {zone} . ct original {ip} daddr @{addresses}");
        self.hook(
            CONFINE,
            format!("{ours} {zone} . oifname != @{egress} drop"),
        );
    }

    /// Takes what has come in untranslated all the same, ahead of the guard's `reject`. The host's
    /// own packets are routed already, so that serves for them.
    pub(super) fn guard_vrf(&mut self, group: Group) {
        let RuleExpressions {
            destination, key, ..
        } = RuleExpressions::of(group);
        let [frontends, ingress] =
            [Part::VrfFrontends, Part::Ingress].map(|it| self.set(SetId::Of(group, it)));
        self.rule(
            "guard",
            format!("{key} @{frontends} iifname . {destination} @{ingress} drop"),
        );
    }
}
