import pytest

from gateway.cluster.slices import nodes_in
from gateway.core.status import State

PORTS = [{"name": "metrics", "port": 9090}, {"name": "http", "port": 8080}]


def slice_of(address, conditions=None, family="IPv4", pod=None):
    endpoint = {"addresses": [address], "conditions": conditions, "targetRef": {"uid": pod}}
    return {"addressType": family, "ports": PORTS, "endpoints": [endpoint]}


@pytest.mark.parametrize(
    ("conditions", "state"),
    [
        (None, State.READY),
        ({"ready": True}, State.READY),
        ({"ready": False}, State.STARTING),
        ({"ready": True, "serving": False}, State.STARTING),
        ({"ready": True, "serving": True, "terminating": True}, State.DRAINING),
    ],
)
def test_conditions_become_a_state(conditions, state):
    assert nodes_in([slice_of("10.0.0.1", conditions)], "http") == {"http://10.0.0.1:8080": state}


def test_the_port_is_found_by_name_or_number():
    assert list(nodes_in([slice_of("10.0.0.1")], "9090")) == ["http://10.0.0.1:9090"]
    assert nodes_in([slice_of("10.0.0.1")], "grpc") == {}


def test_the_placeholder_of_a_service_without_pods_is_empty():
    assert nodes_in([{"addressType": "IPv4", "ports": None, "endpoints": None}], "http") == {}


def test_a_dual_stack_pod_is_one_node():
    slices = [
        slice_of("fd00::1", family="IPv6", pod="both"),
        slice_of("fd00::2", family="IPv6", pod="only"),
        slice_of("10.0.0.1", pod="both"),
    ]
    assert set(nodes_in(slices, "http")) == {"http://10.0.0.1:8080", "http://[fd00::2]:8080"}


def test_an_endpoint_in_two_slices_has_one_state_in_either_order():
    slices = [slice_of("10.0.0.1", {"terminating": True}), slice_of("10.0.0.1")]
    expected = {"http://10.0.0.1:8080": State.DRAINING}
    assert nodes_in(slices, "http") == nodes_in(slices[::-1], "http") == expected
