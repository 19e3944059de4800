"""A short form of tests/chaos/kills.py."""

import random

import pytest

from tests.chaos import kills


@pytest.fixture(scope="module")
def served(fetched):
    with kills.gateway() as served:
        yield served


@pytest.mark.parametrize("kind", ["reasoning", "schema"])
def test_streams_of_every_api_outlive_a_kill(served, kind):
    hit, faults = kills.kill_once(served, kind, random.Random(1))
    assert hit and not faults
