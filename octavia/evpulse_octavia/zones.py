"""The `[ovn_evpulse]` section of octavia.conf, which maps networks to evpulse's zones."""

import uuid
from collections.abc import Mapping

from oslo_config import cfg

GROUP = "ovn_evpulse"
MAX_ZONE_BYTES = 128

OPTIONS: list[cfg.Opt] = [
    cfg.DictOpt(
        "zones",
        default={},
        help="NETWORK_ID:ZONE pairs, with commas between them. In these networks, a member with "
        "no logical port is checked by the evpulse whose [[ovn]] section has that zone.",
    )
]


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """For oslo-config-generator."""
    return [(GROUP, OPTIONS)]


def read(conf: cfg.ConfigOpts) -> Mapping[str, str]:
    """The zone of each network, by the network's id."""
    conf.register_opts(OPTIONS, GROUP)
    zones = {}
    for network, zone in conf[GROUP].zones.items():
        try:
            network_id = str(uuid.UUID(network))
        except ValueError:
            raise ValueError(
                f"[{GROUP}] zones: {network!r} is not a network's id; "
                "`openstack network list` shows the ids"
            ) from None
        # A forgotten comma leaves the next pair in the zone, with its colon.
        if not zone or len(zone.encode()) > MAX_ZONE_BYTES or ":" in zone or not zone.isprintable():
            raise ValueError(
                f"[{GROUP}] zones: {zone!r} is not a zone, which has 1 to {MAX_ZONE_BYTES} bytes "
                "and no colon; write NETWORK_ID:ZONE pairs with commas between them"
            )
        if network_id in zones:
            raise ValueError(f"[{GROUP}] zones: network {network_id} is given twice")
        zones[network_id] = zone
    return zones
