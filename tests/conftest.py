import asyncio
import gc
import os
from functools import partial

import pytest

from gateway.library.store import Store
from tests.support.cache import download, use_own_cache
from tests.support.models.puppet import HOLLOW_CALL, puppet_model
from tests.support.scripted import fronting
from tests.support.served import Served, starters

# The files that take longest, in that order. They start first, so that the workers end together.
LONGEST = (
    "placement/gpu/",
    "backend/test_slow.py",
    "answer/test_resume.py",
    "promptcache/test_conversations.py",
    "answer/repairs/",
    "node/test_pool.py",
    "node/test_changes.py",
    "console/",
    "e2e/test_cases.py",
    "e2e/test_histories.py",
    "clients/",
    "e2e/test_vision.py",
    "e2e/test_turns.py",
    "e2e/test_openai_backend.py",
    "accounts/test_keys.py",
    "library/test_ollama_commands.py",
    "library/test_added.py",
    "promptcache/test_isolation.py",
    "cluster/",
    "chaos/",
    "deploy/test_prometheus.py",
    "accounts/",
    "cli/",
    "e2e/",
    "placement/",
    "node/",
    "answer/",
    "request/",
    "checks/schema/test_backend.py",
    "library/",
)


def pytest_configure(config):
    config.add_cleanup(use_own_cache().close)
    os.environ["GGML_NO_BACKTRACE"] = "1"  # or a backend that aborts first spends seconds in a debugger
    gc.set_threshold(20_000)  # at the default, importing the SDKs is largely collecting


@pytest.fixture(scope="session", autouse=True)
def _state_folder(tmp_path_factory):
    """No gateway that a test starts counts its tokens as the user's."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _logs_stay_as_they_are(monkeypatch):
    """A command that runs in this process would tie every later log to one test's captured output."""
    monkeypatch.setattr("gateway.cli.main.configure_logs", lambda level: None)


def pytest_collection_modifyitems(items):
    def rank(item):
        path = item.nodeid.removeprefix("tests/")
        return next((at for at, start in enumerate(LONGEST) if path.startswith(start)), len(LONGEST))

    items.sort(key=rank)


@pytest.fixture(scope="session")
def fetched():
    """The newest build under None, build 9222, and the starter models under their sources."""
    found, newest = asyncio.run(download()), Store().engines.find(None)
    assert newest and newest.server != found[9222].server, "`tests/run --install` builds the newest llama.cpp"
    return found | {None: newest}


@pytest.fixture(scope="session")
def gateway(fetched):
    """The real command over the three starters, shared by the tests that leave it as they found it."""
    with Served({"models": starters()}) as served:
        yield served


@pytest.fixture(scope="session")
def old_gateway(fetched):
    """As `gateway`, on build 9222."""
    with Served({"llama_build": 9222, "models": starters()}) as served:
        yield served


def _puppets(build):
    models = {"chat": puppet_model(preload=True), "caller": puppet_model(HOLLOW_CALL)}
    return Served({"llama_build": build, "models": models})


@pytest.fixture(scope="session")
def puppet_gateway(fetched):
    """Shared as `gateway` is. Its `chat` makes small talk, and its `caller` calls tools."""
    with _puppets(None) as served:
        yield served


@pytest.fixture(scope="session")
def old_puppet_gateway(fetched):
    with _puppets(9222) as served:
        yield served


@pytest.fixture
def fronted(aiohttp_server, aiohttp_client):
    """`async with fronted(scripted_backend, **config) as client`."""
    return partial(fronting, aiohttp_server, aiohttp_client)
