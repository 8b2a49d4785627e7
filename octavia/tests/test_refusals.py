import json
from dataclasses import replace

import pytest

from evpulse_octavia import refusals
from evpulse_octavia.model import Member, Monitor, Pool

HTTP = Monitor("HTTP", delay=5, timeout=3, max_retries=2, max_retries_down=3)
TCP = replace(HTTP, type="TCP")
FABRIC = Member("198.18.0.12", 80, "blue-subnet", zone="blue")
LOCAL = Member("198.18.0.20", 80, "blue-subnet")


def pool(monitor, *members, protocol="TCP", name="web"):
    return Pool(name, protocol, monitor, {f"m{number}": it for number, it in enumerate(members)})


def reason(tested, *others):
    return next(refusals.of_pool(tested, others), None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"delay": 0}, "delay must be from 1 to 3600"),
        ({"delay": 3601}, "delay must be from 1 to 3600"),
        ({"timeout": 0}, "timeout must be from 1"),
        ({"timeout": 6}, "at most the delay"),
        ({"delay": 100, "timeout": 61}, "timeout must be from 1 to 60"),
        ({"type": "SCTP"}, "there is no monitor of type SCTP"),
        ({"type": "TCP", "domain_name": "a.example"}, "no use for domain_name"),
        ({"http_version": 1.0}, "evpulse sends HTTP/1.1"),
        ({"http_method": "CONNECT"}, "CONNECT is not supported"),
        ({"url_path": "/é"}, "write it as %C3%A9"),
        ({"url_path": "/a#b"}, "write it as %23"),
        ({"expected_codes": "199"}, "from 200 to 599"),
        ({"expected_codes": "200, 600"}, "from 200 to 599"),
        ({"expected_codes": "\u0662\u0660\u0660"}, "from 200 to 599"),
        ({"expected_codes": "204-200"}, "runs backwards"),
    ],
)
def test_a_monitor_that_evpulse_cannot_run_is_refused(change, cause):
    assert cause in reason(pool(replace(HTTP, **change), FABRIC))


def test_a_monitor_at_the_limits_is_accepted():
    settings = {"expected_codes": "200-599", "url_path": "/a?b=%23", "http_version": 1.1}
    assert reason(pool(replace(HTTP, delay=3600, timeout=60, **settings), FABRIC)) is None


def test_the_limits_of_evpulse_do_not_hold_for_what_ovn_checks():
    slow = replace(TCP, timeout=10)
    assert reason(pool(slow, LOCAL)) is None
    assert "at most the delay" in reason(pool(slow, LOCAL, FABRIC))


def test_only_ovns_own_monitors_go_with_a_logical_port():
    assert reason(pool(TCP, FABRIC, LOCAL)) is None
    assert "member 198.18.0.20:80 has a logical port" in reason(pool(HTTP, FABRIC, LOCAL))


def test_an_sctp_pool_cannot_be_checked():
    assert reason(pool(None, FABRIC, protocol="SCTP")) is None
    assert "SCTP pool" in reason(pool(TCP, FABRIC, protocol="SCTP"))


def test_a_ping_has_no_port():
    with_port = replace(FABRIC, monitor_port=81)
    assert "a PING has no port" in reason(pool(replace(HTTP, type="PING"), with_port))


def test_pools_that_share_a_member_must_check_it_alike():
    web = pool(HTTP, FABRIC)
    for monitor, member in [
        (HTTP, FABRIC),
        (None, FABRIC),
        (TCP, replace(FABRIC, protocol_port=81)),
    ]:
        assert reason(web, pool(monitor, member, name="other")) is None
    for monitor, member in [(TCP, FABRIC), (HTTP, replace(FABRIC, monitor_port=81))]:
        assert "pool other has member" in reason(web, pool(monitor, member, name="other"))


def test_a_shared_member_is_found_however_its_address_is_written():
    short, long = (replace(FABRIC, address=it) for it in ["2001:db8::a", "2001:DB8:0::A"])
    assert "pool other has member" in reason(pool(HTTP, short), pool(TCP, long, name="other"))


def test_an_address_is_in_one_zone():
    for zone in ["green", None]:
        twin = replace(FABRIC, protocol_port=81, subnet_id="green-subnet", zone=zone)
        assert "in two zones" in reason(pool(HTTP, FABRIC), pool(None, twin, name="other"))


def test_a_large_pool_can_have_one_monitor_port_but_not_many():
    addresses = [f"198.18.{number // 256}.{number % 256}" for number in range(2000)]
    members = [replace(FABRIC, address=it, monitor_port=8080) for it in addresses]
    assert reason(pool(HTTP, *members)) is None
    assert json.loads(pool(HTTP, *members).options()["evpulse-check"])["port"] == 8080
    assert "too many members" in reason(pool(HTTP, *members, replace(FABRIC, protocol_port=81)))
