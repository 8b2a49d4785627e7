"""What octavia-api calls. It makes a driver for each request."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_interface
from typing import Any

from octavia_lib.api.drivers import data_models, exceptions, provider_base
from oslo_config import cfg
from ovn_octavia_provider.common import clients
from ovn_octavia_provider.common import config as ovn_config
from ovn_octavia_provider.common import constants as ovn_constants
from ovn_octavia_provider.common.utils import ovn_name
from ovn_octavia_provider.driver import OvnProviderDriver

from . import refusals, zones
from .helper import STORE_POOL, Helper
from .model import Member, Monitor, Pool


def given(request: data_models.BaseDataModel, model: type[Member | Monitor]) -> dict[str, Any]:
    """The model's fields that a request sets."""
    values = {it.name: getattr(request, it.name, data_models.Unset) for it in fields(model)}
    return {name: it for name, it in values.items() if not isinstance(it, data_models.UnsetType)}


class Driver(OvnProviderDriver):
    def __init__(self) -> None:
        # The OVN provider's own constructor would start a second helper.
        provider_base.ProviderDriver.__init__(self)
        ovn_config.register_opts()
        self._ovn_helper: Helper = Helper(notifier=False)
        self._zones = zones.read(cfg.CONF)
        # The load balancer's pools as this request leaves them, which OVN does not have yet.
        self._pools: dict[str, Pool] = {}

    def loadbalancer_create(self, loadbalancer: data_models.LoadBalancer) -> None:
        try:
            with self._ovn_helper.all_or_none():
                super().loadbalancer_create(loadbalancer)
        except exceptions.UnsupportedOptionError:
            self._delete_vip_ports(loadbalancer)
            raise

    def pool_create(self, pool: data_models.Pool) -> None:
        self._pools[pool.pool_id] = Pool(pool.pool_id, pool.protocol)
        super().pool_create(pool)

    def health_monitor_create(self, healthmonitor: data_models.HealthMonitor) -> None:
        with self._ovn_helper.all_or_none():
            pool = self._pool(healthmonitor.pool_id)
            pool.monitor = Monitor(**given(healthmonitor, Monitor))
            pool.members = self._with_zones(pool.members)
            self._store(pool)
            super().health_monitor_create(healthmonitor)

    def health_monitor_update(
        self,
        old_healthmonitor: data_models.HealthMonitor,
        new_healthmonitor: data_models.HealthMonitor,
    ) -> None:
        with self._ovn_helper.all_or_none():
            pool = self._pool(old_healthmonitor.pool_id)
            settings = given(old_healthmonitor, Monitor) | given(new_healthmonitor, Monitor)
            pool.monitor = Monitor(**settings)
            self._store(pool)
            super().health_monitor_update(old_healthmonitor, new_healthmonitor)

    def _members_create(self, members: list[data_models.Member]) -> None:
        if not members:
            return
        with self._ovn_helper.all_or_none():
            pool = self._pool(members[0].pool_id)
            pool.members |= self._members(pool, members)
            self._store(pool)
            super()._members_create(members)

    def member_update(self, old_member: data_models.Member, new_member: data_models.Member) -> None:
        with self._ovn_helper.all_or_none():
            pool = self._pool(old_member.pool_id)
            pool.members |= self._members(pool, [new_member], given(old_member, Member))
            self._store(pool)
            member = pool.members[new_member.member_id]
            if member.zone:
                # Without it, the OVN provider forgets that the member is in ERROR.
                new_member.admin_state_up = member.admin_state_up
            super().member_update(old_member, new_member)

    def member_batch_update(self, pool_id: str, members: list[data_models.Member]) -> None:
        with self._ovn_helper.all_or_none():
            pool = self._pool(pool_id)
            pool.members = self._members(pool, members)
            self._store(pool)
            super().member_batch_update(pool_id, members)

    def _check_monitor_options(self, member: data_models.Member) -> bool:
        """`refusals.of_member` has dealt with them."""
        return False

    def _validate_hm_support(self, hm: data_models.HealthMonitor, action: str = "create") -> None:
        """`refusals.of_pool` has dealt with it."""

    def _pool(self, pool_id: str) -> Pool:
        if pool_id not in self._pools:
            _, row = self._ovn_helper._find_ovn_lb_by_pool_id(pool_id)
            if row is None:
                cause = f"pool {pool_id} is not in OVN's Northbound database"
                raise exceptions.DriverError(user_fault_string=cause, operator_fault_string=cause)
            self._pools |= self._ovn_helper.pools(row)
        return self._pools[pool_id]

    def _store(self, pool: Pool) -> None:
        others = [it for it in self._pools.values() if it.protocol == pool.protocol]
        refusals.refuse(refusals.of_pool(pool, [it for it in others if it is not pool]))
        # A copy, since this request may go on to change the pool.
        copy = replace(pool, members=dict(pool.members))
        self._ovn_helper.add_request({"type": STORE_POOL, "info": copy})

    def _members(
        self,
        pool: Pool,
        requests: Sequence[data_models.Member],
        defaults: dict[str, Any] | None = None,
    ) -> dict[str, Member]:
        """The members as the requests leave them."""
        vip_subnet_id = cache(lambda: self._ovn_helper._get_subnet_from_pool(pool.id)[0])
        members = {}
        for request in requests:
            known = pool.members.get(request.member_id)
            settings = (defaults or {}) | given(request, Member)
            member = replace(known, **settings) if known else Member(**settings)
            subnet_id = known.subnet_id if known else member.subnet_id or vip_subnet_id()
            members[request.member_id] = replace(member, subnet_id=subnet_id)
        members = self._with_zones(members)
        for request in requests:
            refusals.refuse(refusals.of_member(members[request.member_id], request))
        return members

    def _with_zones(self, members: dict[str, Member]) -> dict[str, Member]:
        """Gives a zone to the fabric members that have none yet."""

        @cache
        def look_up(subnet_id: str) -> tuple[str | None, set[IPv4Address | IPv6Address]]:
            """The subnet's zone, and the addresses of its network's logical ports."""
            subnet = clients.get_neutron_client().find_subnet(subnet_id)
            if subnet is None or subnet.network_id not in self._zones:
                return None, set()
            network_id = subnet.network_id
            switch = self._ovn_helper.ovn_nbdb_api.lookup("Logical_Switch", ovn_name(network_id))
            # A port with no port security has its addresses only here.
            key = ovn_constants.OVN_PORT_CIDR_EXT_ID_KEY
            cidrs = " ".join(port.external_ids.get(key, "") for port in switch.ports).split()
            return self._zones[network_id], {ip_interface(it).ip for it in cidrs}

        def with_zone(member: Member) -> Member:
            if member.zone or not member.subnet_id:
                return member
            zone, with_port = look_up(member.subnet_id)
            return member if ip_address(member.address) in with_port else replace(member, zone=zone)

        return {id_: with_zone(member) for id_, member in members.items()}

    def _delete_vip_ports(self, loadbalancer: data_models.LoadBalancer) -> None:
        """Octavia forgets a load balancer that is refused, and would leave its ports behind."""
        for port in clients.get_neutron_client().ports(network_id=loadbalancer.vip_network_id):
            name = port.name or ""
            if name.startswith(ovn_constants.LB_VIP_PORT_PREFIX) and name.endswith(
                loadbalancer.loadbalancer_id
            ):
                self._ovn_helper.delete_port(port.id)
