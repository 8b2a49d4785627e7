"""What octavia-driver-agent runs. It reports the statuses that evpulse writes in OVN."""

import ipaddress
import threading
from collections import defaultdict
from functools import partial
from multiprocessing.synchronize import Event
from queue import SimpleQueue

from octavia_lib.common import constants
from oslo_config import cfg
from oslo_log import log
from ovn_octavia_provider.agent import OvnProviderAgent
from ovn_octavia_provider.common import config as ovn_config
from ovn_octavia_provider.ovsdb.impl_idl_ovn import OvnSbIdlForLb
from ovsdbapp.backend.ovs_idl.connection import Connection
from ovsdbapp.backend.ovs_idl.event import RowEvent

from .helper import Helper
from .northbound import PORT_PREFIX, Editor, Row, has_fabric_members, member_statuses, stored_pools

LOG = log.getLogger(__name__)

# Of all the controllers' agents, the one with this OVSDB lock reports.
LOCK_NAME = "evpulse_octavia_status"
# Changes are gathered for this long, in which most new members get their first verdict.
BATCH_SECONDS = 0.5
RETRY_SECONDS = 5

# A member's protocol, address and port.
Service = tuple[str, ipaddress.IPv4Address | ipaddress.IPv6Address, int]


class Changed(RowEvent):
    """Notes the load balancer of each row that is added, changed or deleted."""

    def __init__(self, table: str, column: str, prefix: str, changed: SimpleQueue[str]) -> None:
        super().__init__((self.ROW_CREATE, self.ROW_UPDATE, self.ROW_DELETE), table, None)
        self._column, self._prefix, self._changed = column, prefix, changed

    def run(self, event: str, row: Row, old: Row) -> None:
        name = getattr(row, self._column)
        if name.startswith(self._prefix):
            self._changed.put(name.removeprefix(self._prefix))


class Reporter:
    """It compares whole states, so it also catches up with what it missed while it was away."""

    def __init__(self) -> None:
        self._helper = Helper()
        self._changed: SimpleQueue[str] = SimpleQueue()
        # The members' statuses of each load balancer, as they were last sent.
        self._reported: dict[str, dict[str, str]] = {}
        self._southbound = OvnSbIdlForLb(event_lock_name=LOCK_NAME)  # type: ignore[abstract]
        self._connection = Connection(self._southbound, ovn_config.get_ovn_ovsdb_timeout())

    def run(self, stop: threading.Event) -> None:
        # Requests to the API reset statuses in the Northbound database, so that is watched too.
        northbound = self._helper.ovn_nbdb_api.idl.notify_handler
        balancers = Changed("Load_Balancer", "name", "", self._changed)
        northbound.watch_event(balancers)
        monitors = Changed("Service_Monitor", "logical_port", PORT_PREFIX, self._changed)
        self._southbound.notify_handler.watch_event(monitors)
        self._connection.start()
        is_current, pause = False, BATCH_SECONDS
        while not stop.wait(pause):
            changed = {self._changed.get() for _ in range(self._changed.qsize())}
            if not self._southbound.has_lock:
                is_current = False
                self._reported.clear()
                continue
            try:
                is_current = self._report(changed if is_current else self._all_balancers())
            except Exception:
                LOG.exception("Cannot read the members' statuses from OVN")
                is_current = False
            pause = BATCH_SECONDS if is_current else RETRY_SECONDS
        northbound.unwatch_event(balancers)
        self._connection.stop()
        self._southbound.stop()
        self._helper.shutdown()

    def _all_balancers(self) -> set[str]:
        rows = self._helper.ovn_nbdb_api.db_list_rows("Load_Balancer").execute(check_error=True)
        return {row.name for row in rows}

    def _report(self, balancer_ids: set[str]) -> bool:
        """Whether all were reported. One that fails does not stop the others."""
        succeeded, verdicts = True, self._verdicts(balancer_ids) if balancer_ids else {}
        for balancer_id in balancer_ids:
            try:
                self._report_one(balancer_id, verdicts.get(balancer_id, {}))
            except Exception:
                LOG.exception("Cannot report the statuses of load balancer %s", balancer_id)
                succeeded = False
        return succeeded

    def _verdicts(self, balancer_ids: set[str]) -> dict[str, dict[Service, str]]:
        verdicts: dict[str, dict[Service, str]] = defaultdict(dict)
        with self._connection.lock:
            for row in self._southbound.tables["Service_Monitor"].rows.values():
                balancer_id = row.logical_port.removeprefix(PORT_PREFIX)
                if balancer_id in balancer_ids:
                    service = (
                        "".join(row.protocol).upper(),
                        ipaddress.ip_address(row.ip),
                        row.port,
                    )
                    # OVN sends connections to a member with no status.
                    is_served = row.status in ([], ["online"])
                    verdicts[balancer_id][service] = (
                        constants.ONLINE if is_served else constants.ERROR
                    )
        return verdicts

    def _report_one(self, balancer_id: str, verdicts: dict[Service, str]) -> None:
        statuses: dict[str, str] = {}
        before: dict[str, str] = {}
        rows = self._helper.rows(balancer_id)
        # All rows count, since the OVN provider's agent takes a load balancer's status from one.
        for row in rows if any(map(has_fabric_members, rows)) else ():
            before |= member_statuses(row)
            self._helper.edit(row, partial(_apply, verdicts))
            self._helper.edit(row, Editor.delete_detached_checks)
            statuses |= member_statuses(row)
        # Since the last report, the API may have sent the statuses that the edit has replaced.
        if self._reported.pop(balancer_id, {}) != statuses or before != statuses:
            self._helper.report(balancer_id)
        if statuses:
            self._reported[balancer_id] = statuses


def _apply(verdicts: dict[Service, str], editor: Editor) -> None:
    """Moves members between ONLINE and ERROR. The other statuses follow from their settings."""
    known, statuses = member_statuses(editor.row), {}
    for pool in stored_pools(editor.row).values():
        for id_, member in pool.members.items():
            service = (pool.protocol, ipaddress.ip_address(member.address), member.protocol_port)
            if service in verdicts and known.get(id_) in (constants.ONLINE, constants.ERROR):
                statuses[id_] = verdicts[service]
    editor.set_statuses(statuses)


def run(exit_event: Event) -> None:
    ovn_config.register_opts()
    stop = threading.Event()
    reporter = threading.Thread(target=Reporter().run, args=[stop], daemon=True)
    reporter.start()
    LOG.info("The ovn-evpulse agent has started")
    try:
        # The OVN provider's agent follows routers, floating IPs and members with a logical port.
        if "ovn" in cfg.CONF.driver_agent.enabled_provider_agents:
            exit_event.wait()
        else:
            OvnProviderAgent(exit_event)
    finally:
        stop.set()
        reporter.join()
