"""Pools, members and monitors, with what evpulse needs of them under Octavia's own names."""

import json
from dataclasses import dataclass, field
from ipaddress import ip_address

from octavia_lib.common import constants

CHECK_OPTION = "evpulse-check"
PORTS_OPTION = "evpulse-ports"

CHECK_TYPES = {
    constants.HEALTH_MONITOR_HTTP: "http",
    constants.HEALTH_MONITOR_HTTPS: "https",
    constants.HEALTH_MONITOR_TLS_HELLO: "tls",
    constants.HEALTH_MONITOR_PING: "icmp",
    constants.HEALTH_MONITOR_TCP: "tcp",
    constants.HEALTH_MONITOR_UDP_CONNECT: "udp",
}


def bracketed(address: str) -> str:
    """An address as OVN writes it before a colon. northd finds a mapping by no other spelling."""
    return f"[{ip_address(address)}]" if ":" in address else address


@dataclass(frozen=True)
class Monitor:
    type: str
    delay: int
    timeout: int
    max_retries: int
    max_retries_down: int
    admin_state_up: bool = True
    url_path: str | None = None
    http_method: str | None = None
    expected_codes: str | None = None
    http_version: float | None = None
    domain_name: str | None = None

    def check(self, port: int | None) -> dict[str, object]:
        """The monitor as one of evpulse's checks."""
        if not self.admin_state_up:
            return {"type": "none"}
        is_hello = self.type == constants.HEALTH_MONITOR_TLS_HELLO
        # It repeats OVN's own options, so that it is valid while those are being changed.
        keys = {
            "type": CHECK_TYPES[self.type],
            "port": port,
            "interval": f"{self.delay}s",
            "retry": f"{self.delay}s",
            "timeout": f"{self.timeout}s",
            "rise": self.max_retries,
            "fall": self.max_retries_down,
            "path": self.url_path,
            "method": self.http_method,
            "status": self.expected_codes,
            "server_name" if is_hello else "host": self.domain_name,
        }
        return {key: value for key, value in keys.items() if value is not None}


@dataclass(frozen=True)
class Member:
    address: str
    protocol_port: int
    subnet_id: str | None = None
    admin_state_up: bool = True
    monitor_port: int | None = None
    # Only a fabric member has one.
    zone: str | None = None

    def __str__(self) -> str:
        return f"{bracketed(self.address)}:{self.protocol_port}"


@dataclass
class Pool:
    id: str
    protocol: str
    monitor: Monitor | None = None
    members: dict[str, Member] = field(default_factory=dict)

    @property
    def fabric_members(self) -> dict[str, Member]:
        return {key: member for key, member in self.members.items() if member.zone}

    @property
    def is_checked(self) -> bool:
        return self.monitor is not None and self.monitor.admin_state_up

    def options(self) -> dict[str, str]:
        """What its `Load_Balancer_Health_Check` rows have beside OVN's own options."""
        members = self.fabric_members.values()
        if self.monitor is None or not members:
            return {}
        ports = {member.monitor_port for member in members}
        # northd copies the options into each member's row, so ports are listed only if they differ.
        if len(ports) == 1 or not self.is_checked:
            return {CHECK_OPTION: json.dumps(self.monitor.check(next(iter(ports), None)))}
        listed = sorted(f"{it}={it.monitor_port}" for it in members if it.monitor_port)
        return {CHECK_OPTION: json.dumps(self.monitor.check(None)), PORTS_OPTION: ",".join(listed)}
