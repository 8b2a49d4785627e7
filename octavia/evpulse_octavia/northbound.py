"""What the provider keeps in a `Load_Balancer` row of OVN's Northbound database.

The key `evpulse:POOL_ID` of its `external_ids` holds a pool's monitor and fabric members as JSON.
The members' mappings and the options of the pool's health checks follow from that.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from octavia_lib.common import constants
from ovn_octavia_provider.common import constants as ovn_constants
from ovsdbapp.backend.ovs_idl import command

from .model import CHECK_OPTION, PORTS_OPTION, Member, Monitor, Pool, bracketed

# A row of the Python IDL, whose attributes come from the server's schema.
Row = Any

POOL_KEY_PREFIX = "evpulse:"
# With the load balancer's id, the logical port of its mappings. northd makes a row for each
# logical port, so load balancers that share a member do not share its check.
PORT_PREFIX = "evpulse-"

ADDRESS_KEYS = (
    ovn_constants.LB_EXT_IDS_VIP_KEY,
    ovn_constants.LB_EXT_IDS_ADDIT_VIP_KEY,
    ovn_constants.LB_EXT_IDS_VIP_FIP_KEY,
    ovn_constants.LB_EXT_IDS_ADDIT_VIP_FIP_KEY,
)
PORT_KEYS = (
    ovn_constants.LB_EXT_IDS_VIP_PORT_ID_KEY,
    ovn_constants.LB_EXT_IDS_ADDIT_VIP_PORT_ID_KEY,
)


def stored_pools(row: Row) -> dict[str, Pool]:
    """The pools that have a monitor or a fabric member, with no other members."""
    pools = {}
    for key, text in row.external_ids.items():
        if key.startswith(POOL_KEY_PREFIX):
            stored = json.loads(text)
            monitor = stored["monitor"] and Monitor(**stored["monitor"])
            members = {id_: Member(**member) for id_, member in stored["members"].items()}
            pool = Pool(key.removeprefix(POOL_KEY_PREFIX), stored["protocol"], monitor, members)
            pools[pool.id] = pool
    return pools


def has_fabric_members(row: Row) -> bool:
    return any(pool.members for pool in stored_pools(row).values())


def member_statuses(row: Row) -> dict[str, str]:
    """The operating statuses that the OVN provider keeps, by the members' ids."""
    return dict(json.loads(row.external_ids.get(ovn_constants.OVN_MEMBER_STATUS_KEY, "{}")))


class Edit(command.BaseCommand):
    """A command that edits one load balancer. It is run again if the row changes meanwhile,
    and does nothing if the row has been deleted.
    """

    def __init__(self, api: Any, row: Row, edit: Callable[["Editor"], None]) -> None:
        super().__init__(api)
        self._uuid = row.uuid
        self._edit = edit

    def run_idl(self, txn: Any) -> None:
        if row := self.api.lookup("Load_Balancer", self._uuid, default=None):
            self._edit(Editor(self.api, txn, row))


class Editor:
    def __init__(self, api: Any, txn: Any, row: Row) -> None:
        self._api = api
        self._new_check = lambda: txn.insert(api.tables["Load_Balancer_Health_Check"])
        self.row = row
        for column in ("external_ids", "ip_port_mappings", "health_check"):
            row.verify(column)

    def store(self, pool: Pool) -> None:
        external_ids, key = self.row.external_ids, POOL_KEY_PREFIX + pool.id
        external_ids.pop(key, None)
        if pool.monitor or pool.fabric_members:
            monitor = pool.monitor and asdict(pool.monitor)
            members = {id_: asdict(member) for id_, member in pool.fabric_members.items()}
            stored = {"protocol": pool.protocol, "monitor": monitor, "members": members}
            external_ids[key] = json.dumps(stored)
        self.row.external_ids = external_ids

    def set_statuses(self, statuses: Mapping[str, str]) -> None:
        known = member_statuses(self.row)
        if not statuses.items() <= known.items():
            new = {ovn_constants.OVN_MEMBER_STATUS_KEY: json.dumps({**known, **statuses})}
            self.row.external_ids = self.row.external_ids | new

    def reset_statuses(self, pool: Pool) -> None:
        """Gives each fabric member the status that its settings call for. ERROR is the agent's."""
        known, statuses = member_statuses(self.row), {}
        ports = self._listener_ports(pool.id)
        is_in_use = any(vip.rpartition(":")[2] in ports for vip in self.row.vips)
        for id_, member in pool.fabric_members.items():
            if not member.admin_state_up:
                statuses[id_] = constants.OFFLINE
            elif not (pool.is_checked and is_in_use):
                statuses[id_] = constants.NO_MONITOR
            elif known.get(id_) != constants.ERROR:
                statuses[id_] = constants.ONLINE
        self.set_statuses(statuses)

    def write_checks(self) -> None:
        """Brings the mappings and the health checks in line with the stored pools."""
        mappings = self.row.ip_port_mappings
        mappings = {key: it for key, it in mappings.items() if not it.startswith(PORT_PREFIX)}
        # Every pool's checks must follow its listeners, or they stay on a VIP of fabric members.
        pools = stored_pools(self.row).values() if has_fabric_members(self.row) else ()
        for pool in pools:
            if pool.monitor:
                mappings |= {bracketed(it.address): self._map(it) for it in pool.members.values()}
                self._write_checks_of(pool)
        self.row.ip_port_mappings = mappings

    def stop_checks(self, pool_id: str) -> None:
        """Takes a pool's health checks off their VIPs, and leaves their rows."""
        for check in self._checks_of(pool_id):
            check.vip = ""

    def delete_detached_checks(self) -> None:
        """Of a floating IP's checks, the OVN provider deletes only one when it is detached."""
        addresses = self._listed(ADDRESS_KEYS)
        # A floating IP that is being attached is on its port already, but not yet listed.
        for port_id in self._listed(PORT_KEYS):
            if port := self._api.lookup("Logical_Switch_Port", port_id, default=None):
                addresses.add(port.external_ids.get(ovn_constants.OVN_PORT_FIP_EXT_ID_KEY))
        key, checks = ovn_constants.LB_EXT_IDS_HM_VIP, self.row.health_check
        kept = [it for it in checks if it.external_ids.get(key) in addresses]
        if kept != checks:
            self.row.health_check = kept

    def _listed(self, keys: tuple[str, ...]) -> set[str]:
        return {it for key in keys for it in self.row.external_ids.get(key, "").split(",") if it}

    def _map(self, member: Member) -> str:
        # OVN wants a source address of the member's family, though evpulse has its own.
        source = "[::]" if ":" in member.address else "0.0.0.0"
        return f"{PORT_PREFIX}{self.row.name}:{source}:{member.zone}"

    def _checks_of(self, pool_id: str) -> list[Row]:
        key = ovn_constants.LB_EXT_IDS_HM_POOL_KEY
        # A check that was made for a disabled pool has a suffix after the id.
        return [it for it in self.row.health_check if pool_id in it.external_ids.get(key, "")]

    def _listener_ports(self, pool_id: str) -> list[str]:
        ports = []
        for key, listener in self.row.external_ids.items():
            port, _, pool_key = listener.partition(":")
            if key.startswith(ovn_constants.LB_EXT_IDS_LISTENER_PREFIX) and pool_id in pool_key:
                ports.append(port)
        return ports

    def _write_checks_of(self, pool: Pool) -> None:
        """One check for each address and listener. The OVN provider has them for one listener."""
        old, address_key = self._checks_of(pool.id), ovn_constants.LB_EXT_IDS_HM_VIP
        if not old:
            return
        options = {k: v for k, v in old[0].options.items() if k not in (CHECK_OPTION, PORTS_OPTION)}
        options |= pool.options()
        by_vip = {(it.external_ids[address_key], it.vip): it for it in old}
        # A new floating IP gets its checks before the load balancer lists it.
        addresses = self._listed(ADDRESS_KEYS) | {address for address, _ in by_vip}
        ports = self._listener_ports(pool.id)
        checks = [it for it in self.row.health_check if it not in old]
        for address in addresses:
            for vip in [f"{bracketed(address)}:{port}" for port in ports] or [""]:
                check = by_vip.get((address, vip)) or self._new_check()
                check.vip, check.options = vip, options
                check.external_ids = old[0].external_ids | {address_key: address}
                checks.append(check)
        self.row.health_check = checks
