"""The OVN provider's worker, which carries out the driver's requests one at a time."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any

from octavia_lib.common import constants
from oslo_log import log
from ovn_octavia_provider.common import constants as ovn_constants
from ovn_octavia_provider.helper import OvnProviderHelper

from .model import Member, Pool, bracketed
from .northbound import Edit, Editor, Row, has_fabric_members, member_statuses, stored_pools

LOG = log.getLogger(__name__)

STORE_POOL = "evpulse_store_pool"
DISABLED_SUFFIX = f":{ovn_constants.DISABLED_RESOURCE_SUFFIX}"
BEST_TO_WORST = (constants.OFFLINE, constants.ONLINE, constants.DEGRADED, constants.ERROR)

# An update for Octavia: a list of records for each kind of object.
Status = dict[str, list[dict[str, str]]]


def pool_id_of(pool_key: str) -> str:
    return pool_key.removeprefix(ovn_constants.LB_EXT_IDS_POOL_PREFIX).removesuffix(DISABLED_SUFFIX)


class Helper(OvnProviderHelper):
    _held: list[dict[str, Any]] | None = None
    _to_report: Set[str] = frozenset()

    def _init_lb_actions(self) -> None:
        super()._init_lb_actions()
        self._lb_request_func_maps[STORE_POOL] = self._store_pool

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Holds requests back until the block has ended, and drops them if it raises."""
        if self._held is not None:
            yield
            return
        held: list[dict[str, Any]] = []
        self._held = held
        try:
            yield
        finally:
            self._held = None
        for request in held:
            self.add_request(request)

    def add_request(self, req: dict[str, Any]) -> None:
        if self._held is None:
            super().add_request(req)
        else:
            self._held.append(req)

    def rows(self, balancer_id: str) -> list[Row]:
        """A load balancer has a row for each protocol."""
        find = self.ovn_nbdb_api.db_find_rows("Load_Balancer", ("name", "=", balancer_id))
        return list(find.execute(check_error=True))

    def pools(self, row: Row) -> dict[str, Pool]:
        """The row's pools, with all their members."""
        stored, statuses, pools = stored_pools(row), member_statuses(row), {}
        for key, listed in row.external_ids.items():
            if not key.startswith(ovn_constants.LB_EXT_IDS_POOL_PREFIX):
                continue
            pool_id = pool_id_of(key)
            pool = stored.get(pool_id) or Pool(pool_id, "".join(row.protocol).upper())
            pool.members = {
                id_: pool.members.get(id_)
                or Member(address, int(port), subnet_id, statuses.get(id_) != constants.OFFLINE)
                for address, port, subnet_id, id_ in self._extract_member_info(listed)
            }
            pools[pool_id] = pool
        return pools

    def edit(self, row: Row, edit: Callable[[Editor], None]) -> None:
        Edit(self.ovn_nbdb_api, row, edit).execute(check_error=True, log_errors=False)

    def report(self, balancer_id: str) -> None:
        """Sends a load balancer's operating statuses, and none of its provisioning statuses.

        The API and the agent may both do so at once, so each reads again after it has sent.
        """
        sent: Status = {}
        while (status := self._operating_statuses(balancer_id)) and status != sent:
            self._octavia_driver_lib.update_loadbalancer_status(status)
            sent = status

    def _operating_statuses(self, balancer_id: str) -> Status:
        rows = self.rows(balancer_id)
        if not (rows and self._octavia_driver_lib.get_loadbalancer(balancer_id)):
            return {}
        status: Status = {}
        for row in rows:
            for kind, records in self._get_current_operating_statuses(row).items():
                status.setdefault(kind, []).extend(
                    {key: it[key] for key in (constants.ID, constants.OPERATING_STATUS)}
                    for it in records
                    if not it[constants.ID].endswith(DISABLED_SUFFIX)
                )
        worst = max(
            status[constants.LOADBALANCERS],
            key=lambda it: BEST_TO_WORST.index(it[constants.OPERATING_STATUS]),
        )
        return status | {constants.LOADBALANCERS: [worst]}

    def _store_pool(self, pool: Pool) -> None:
        """Comes before the OVN provider's own request, so that a member enters its VIP checked."""

        def edit(editor: Editor) -> None:
            editor.store(pool)
            editor.write_checks()
            # Of members that are created together, only those that are OFFLINE stay out of the VIP.
            known = member_statuses(editor.row)
            disabled = [id_ for id_, it in pool.fabric_members.items() if not it.admin_state_up]
            editor.set_statuses({id_: constants.OFFLINE for id_ in disabled if id_ not in known})

        self.edit(self._find_ovn_lb_by_pool_id(pool.id)[1], edit)

    def _finish_request(self, editor: Editor) -> None:
        """Follows whatever the OVN provider has just added, changed or removed."""
        pools = self.pools(editor.row)
        for stored in stored_pools(editor.row).values():
            pool = pools.get(stored.id, Pool(stored.id, stored.protocol))
            editor.store(pool)
            editor.reset_statuses(pool)
        editor.write_checks()

    def _update_status_to_octavia(self, status: Status) -> None:  # type: ignore[override]
        """The OVN provider ends most of the driver's requests here."""
        to_report: set[str] = set()
        statuses: dict[str, str] = {}
        for balancer in status.get(constants.LOADBALANCERS, []):
            try:
                for row in filter(stored_pools, self.rows(balancer[constants.ID])):
                    self.edit(row, self._finish_request)
                    if has_fabric_members(row):
                        to_report.add(row.name)
                        statuses |= member_statuses(row)
            except Exception:
                LOG.exception("Cannot write the checks of load balancer %s", balancer[constants.ID])
                balancer[constants.PROVISIONING_STATUS] = constants.ERROR
        for member in status.get(constants.MEMBERS, []):
            if member[constants.ID] in statuses:
                member[constants.OPERATING_STATUS] = statuses[member[constants.ID]]
        super()._update_status_to_octavia(status)
        self._to_report = to_report
        self._report_after_last_request()

    def handle_member_dvr(self, members: list[dict[str, Any]]) -> None:
        """It follows the creation or deletion of members, and has no update for Octavia."""
        try:
            super().handle_member_dvr(members)
        finally:
            self._report_after_last_request()

    def _report_after_last_request(self) -> None:
        """Most requests say that all they touched is ONLINE, whatever its members are."""
        # The load balancer is ACTIVE now, so a tenant's next call could overtake a delayed request.
        if all(it["type"] == ovn_constants.REQ_TYPE_EXIT for it in self.requests.queue.copy()):
            for balancer_id in self._to_report:
                self.report(balancer_id)

    def listener_delete(self, listener: dict[str, Any]) -> Any:
        """The OVN provider would leave a disabled listener's key, and with it the port's checks."""
        key = self._get_listener_key(listener[constants.ID])

        def enable_with_no_pool(editor: Editor) -> None:
            external_ids = editor.row.external_ids
            if external_ids.pop(key + DISABLED_SUFFIX, None):
                editor.row.external_ids = external_ids | {key: ":"}

        for row in filter(stored_pools, self.rows(listener[constants.LOADBALANCER_ID])):
            self.edit(row, enable_with_no_pool)
        return super().listener_delete(listener)

    def hm_update(self, info: dict[str, Any]) -> Any:
        return self._with_active_listeners(super().hm_update(info), info[constants.POOL_ID])

    def hm_delete(self, info: dict[str, Any]) -> Any:
        return self._with_active_listeners(super().hm_delete(info), info[constants.POOL_ID])

    def _with_active_listeners(self, status: Status, pool_id: str) -> Status:
        """The OVN provider leaves them PENDING_UPDATE after an update, or for a disabled pool."""
        pool_key, row = self._find_ovn_lb_by_pool_id(pool_id)
        if constants.POOLS in status:
            status[constants.LISTENERS] = [
                {constants.ID: id_, constants.PROVISIONING_STATUS: constants.ACTIVE}
                for id_ in self._get_pool_listeners(row, pool_key.removesuffix(DISABLED_SUFFIX))
            ]
        return status

    def _update_member_statuses(
        self, ovn_lb: Row, pool_id: str, provisioning_status: str, operating_status: str
    ) -> Any:
        """The OVN provider would not find a disabled pool, and leave its monitor half deleted."""
        if self._get_pool_key(pool_id) not in ovn_lb.external_ids:
            pool_id += DISABLED_SUFFIX
        return super()._update_member_statuses(
            ovn_lb, pool_id, provisioning_status, operating_status
        )

    def _fabric_members(self, row: Row, pool_id: str) -> list[Member]:
        pool = stored_pools(row).get(pool_id)
        return list(pool.members.values()) if pool else []

    def _update_hm_member(
        self, ovn_lb: Row, pool_key: str, backend_ip: str, delete: bool = False
    ) -> Any:
        members = self._fabric_members(ovn_lb, pool_id_of(pool_key))
        # A batch update has already unmapped the fabric members that it deletes.
        is_unmapped = delete and bracketed(backend_ip) not in ovn_lb.ip_port_mappings
        if is_unmapped or any(member.address == backend_ip for member in members):
            return constants.ONLINE
        return super()._update_hm_member(ovn_lb, pool_key, backend_ip, delete)

    def _get_pool_listener_port(self, ovn_lb: Row, pool_key: str) -> Any:
        """With no port, a new check is on no VIP until the request is finished.

        By then it has evpulse's options, and each member the mapping that it needs for traffic.
        """
        if self._fabric_members(ovn_lb, pool_id_of(pool_key)):
            return None
        return super()._get_pool_listener_port(ovn_lb, pool_key)

    def _update_lbhc_vip_port(self, lbhc: Row, vip_port: int) -> Any:
        """A further listener gets checks of its own, and does not take those of the first."""
        pool_id = lbhc.external_ids[ovn_constants.LB_EXT_IDS_HM_POOL_KEY]
        if self._fabric_members(self._find_ovn_lb_by_pool_id(pool_id)[1], pool_id):
            return True
        return super()._update_lbhc_vip_port(lbhc, vip_port)

    def _clean_ip_port_mappings(self, ovn_lb: Row, pool_key: str | None = None) -> None:
        """A monitor's checks end together with its mappings, so that the VIP is never empty."""

        def forget_monitor(editor: Editor) -> None:
            pool = stored_pools(editor.row).get(pool_id_of(pool_key or ""))
            if pool:
                pool.monitor = None
                editor.store(pool)
                editor.stop_checks(pool.id)
            editor.write_checks()

        if pool_key and pool_key not in ovn_lb.external_ids:
            pool_key += DISABLED_SUFFIX
        with self.ovn_nbdb_api.transaction(check_error=True):
            super()._clean_ip_port_mappings(ovn_lb, pool_key)
            self.edit(ovn_lb, forget_monitor)
