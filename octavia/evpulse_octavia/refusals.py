"""What cannot be honoured. Of the reasons that a function yields, the first becomes a 501."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from octavia_lib.api.drivers import data_models, exceptions
from octavia_lib.common import constants
from ovn_octavia_provider.common import constants as ovn_constants

from .model import CHECK_TYPES, PORTS_OPTION, Member, Monitor, Pool, bracketed

# The limits of evpulse's checks.
MAX_DELAY_SECONDS = 3600
MAX_TIMEOUT_SECONDS = 60
MAX_PORTS_BYTES = 32 << 10
FINAL_STATUS_CODES = range(200, 600)
UNSENDABLE_IN_PATH = re.compile(r"[^!-~]|[#<>`]")

NAMED_TYPES = (
    constants.HEALTH_MONITOR_HTTP,
    constants.HEALTH_MONITOR_HTTPS,
    constants.HEALTH_MONITOR_TLS_HELLO,
)
NOT_IN_FABRIC = "has a logical port, or its network is mapped to no zone"


def refuse(reasons: Iterable[str]) -> None:
    for reason in reasons:
        raise exceptions.UnsupportedOptionError(
            user_fault_string=reason, operator_fault_string=reason
        )


def of_member(member: Member, request: data_models.Member) -> Iterator[str]:
    if request.monitor_address:
        yield "monitor_address is not supported, since a member is checked at its own address"
    if not member.zone:
        if member.monitor_port:
            yield f"monitor_port needs evpulse, and member {member} {NOT_IN_FABRIC}"
        return
    if request.backup:
        yield "OVN has no backup members; list the member in backups of evpulse's [[ovn]] section"
    if request.weight not in (1, None, data_models.Unset):
        yield "OVN gives all members the same weight, so weight must be 1"


def of_pool(pool: Pool, others: Iterable[Pool]) -> Iterator[str]:
    """`others` are the load balancer's other pools of the same protocol."""
    monitor, in_fabric = pool.monitor, pool.fabric_members.values()
    yield from _of_sharing(pool, list(others))
    if monitor is None:
        return
    needs_evpulse = monitor.type not in ovn_constants.SUPPORTED_HEALTH_MONITOR_TYPES
    if needs_evpulse or in_fabric:
        if pool.protocol == constants.PROTOCOL_SCTP:
            yield "OVN has no health checks for an SCTP pool"
        yield from _of_monitor(monitor)
    for member in pool.members.values():
        if needs_evpulse and not member.zone:
            yield (
                f"a monitor of type {monitor.type} needs evpulse, "
                f"and member {member} {NOT_IN_FABRIC}"
            )
        if member.monitor_port and monitor.type == constants.HEALTH_MONITOR_PING:
            yield f"a PING has no port, and member {member} has a monitor_port"
    if len(pool.options().get(PORTS_OPTION, "")) > MAX_PORTS_BYTES:
        yield "the pool has too many members for them to differ in monitor_port"


def _of_monitor(monitor: Monitor) -> Iterator[str]:
    if monitor.type not in CHECK_TYPES:
        yield f"there is no monitor of type {monitor.type}; there are {', '.join(CHECK_TYPES)}"
    if not 1 <= monitor.delay <= MAX_DELAY_SECONDS:
        yield f"delay must be from 1 to {MAX_DELAY_SECONDS} seconds"
    if not 1 <= monitor.timeout <= min(monitor.delay, MAX_TIMEOUT_SECONDS):
        yield f"timeout must be from 1 to {MAX_TIMEOUT_SECONDS} seconds, and at most the delay"
    if monitor.type not in NAMED_TYPES and (monitor.domain_name or monitor.http_version):
        yield f"a monitor of type {monitor.type} has no use for domain_name or http_version"
    if monitor.http_version not in (None, 1.1):
        yield f"http_version {monitor.http_version} is not supported; evpulse sends HTTP/1.1"
    if monitor.http_method == constants.HEALTH_MONITOR_HTTP_METHOD_CONNECT:
        yield "http_method CONNECT is not supported, since it asks for a tunnel and not for a path"
    if odd := UNSENDABLE_IN_PATH.search(monitor.url_path or ""):
        yield f"a request cannot carry {odd[0]!r} in url_path; write it as {quote(odd[0])}"
    if monitor.expected_codes:
        codes = [int(code) for code in re.split("[,-]", monitor.expected_codes)]
        if not monitor.expected_codes.isascii() or any(
            it not in FINAL_STATUS_CODES for it in codes
        ):
            yield "expected_codes must be from 200 to 599"
        if "-" in monitor.expected_codes and codes[0] > codes[1]:
            yield f"expected_codes {monitor.expected_codes} runs backwards"


def _of_sharing(pool: Pool, others: list[Pool]) -> Iterator[str]:
    """In a load balancer, OVN has one mapping for an address, and one status for a port of it."""
    by_address: dict[str, list[tuple[Pool, Member]]] = {}
    for other in [pool, *others]:
        for twin in other.members.values():
            by_address.setdefault(bracketed(twin.address), []).append((other, twin))
    for member in pool.members.values():
        for other, twin in by_address[bracketed(member.address)]:
            if twin.zone != member.zone and twin.subnet_id != member.subnet_id:
                yield (
                    f"pool {other.id} has {member.address} in another network, and OVN cannot "
                    "check one address of a load balancer in two zones"
                )
            is_shared = member.zone and twin.protocol_port == member.protocol_port
            if not (is_shared and pool.monitor and other.monitor):
                continue
            if (pool.monitor, member.monitor_port) != (other.monitor, twin.monitor_port):
                yield (
                    f"pool {other.id} has member {member} too, with another monitor or "
                    "monitor_port, and OVN keeps one status for both"
                )
