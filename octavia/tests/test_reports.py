"""When statuses are sent, in orders of events that a real cloud takes only by chance."""

from ipaddress import ip_address
from queue import Queue
from unittest.mock import Mock

import pytest
from ovn_octavia_provider.common import constants
from ovsdbapp.backend.ovs_idl.idlutils import RowNotFound

from evpulse_octavia.agent import Reporter
from evpulse_octavia.helper import Helper
from evpulse_octavia.model import Member, Pool
from evpulse_octavia.northbound import Edit, Editor

FAILING = {("TCP", ip_address("198.18.0.13"), 80): "ERROR"}


def row_with(member_id, zone):
    """An editor of a load balancer's row that has one ONLINE member."""
    editor = Editor(Mock(), Mock(), Mock(external_ids={}, health_check=[]))
    editor.store(Pool("web", "TCP", None, {member_id: Member("198.18.0.13", 80, zone=zone)}))
    editor.set_statuses({member_id: "ONLINE"})
    return editor


def reports_after(change, *editors):
    """How many reports follow from the change, once the agent has caught up."""
    helper = Mock(rows=lambda _: [it.row for it in editors])
    helper.edit = lambda row, edit: edit(Editor(Mock(), Mock(), row))
    reporter = Reporter.__new__(Reporter)
    reporter._helper, reporter._reported = helper, {}
    reporter._report_one("balancer", FAILING)
    helper.report.reset_mock()
    change()
    reporter._report_one("balancer", FAILING)
    return helper.report.call_count


def test_nothing_is_reported_while_nothing_changes():
    assert reports_after(lambda: None, row_with("b13", "blue")) == 0


def test_an_error_that_the_api_has_replaced_is_reported_again():
    fabric = row_with("b13", "blue")
    assert reports_after(lambda: fabric.set_statuses({"b13": "ONLINE"}), fabric) == 1


def test_a_change_in_a_protocol_with_no_fabric_member_is_reported():
    fabric, local = row_with("b13", "blue"), row_with("b20", None)
    assert reports_after(lambda: local.set_statuses({"b20": "ERROR"}), fabric, local) == 1


def test_a_row_that_was_deleted_meanwhile_is_not_edited():
    def lookup(table, record, **given):
        if "default" not in given:
            raise RowNotFound(table=table, col="uuid", match=record)
        return given["default"]

    edit = Mock()
    Edit(Mock(lookup=lookup), Mock(), edit).run_idl(Mock())
    edit.assert_not_called()


def helper_after_a_step(waiting):
    """A helper that has just ended one step of a request, with another in its queue."""
    helper, row = Helper.__new__(Helper), row_with("b13", "blue").row
    helper.rows, helper.requests = lambda _: [row], Queue()
    helper.edit, helper.report, helper._octavia_driver_lib = Mock(), Mock(), Mock()
    helper.requests.put({"type": waiting})
    helper._update_status_to_octavia({"loadbalancers": [{"id": "balancer"}]})
    return helper


@pytest.mark.parametrize(
    ("waiting", "reports"), [(constants.REQ_TYPE_MEMBER_UPDATE, 0), (constants.REQ_TYPE_EXIT, 1)]
)
def test_only_the_last_step_of_a_request_reports(waiting, reports):
    assert helper_after_a_step(waiting).report.call_count == reports


def test_a_last_step_with_no_update_for_octavia_comes_before_the_report():
    helper = helper_after_a_step(constants.REQ_TYPE_HANDLE_MEMBER_DVR)
    helper.report.assert_not_called()
    helper.requests.get()
    helper._find_ovn_lb_by_pool_id = lambda _: ("pool_web", Mock(external_ids={}))
    helper.handle_member_dvr([{"id": "b13", "pool_id": "web"}])
    helper.report.assert_called_once()
