import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.browsing import ODD_NAME, opened, use_key, view
from tests.support.models.hollow import hollow_model
from tests.support.models.puppet import SMALL_TALK, puppet, puppet_model
from tests.support.pretend import Gpus
from tests.support.served import Served, chat_model
from tests.support.services.hub import Hub
from tests.support.templates import OWN, model_with

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
THOUGHT = "Let me <b>think</b> this over\n</think>\n\n"
CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n<i>Oslo</i> by the fjord\n"
    "</parameter>\n</function>\n</tool_call>"
)
FENCED_CALL = '```json\n{"name": "weather", "arguments": {"city": "Oslo"}}\n```'
KEYS = [
    {"name": "ops", "key": "ops-key", "admin": True},
    {"name": "app", "key": "app-key"},
    {"name": "batch", "key": "batch-key", "limits": {"tokens": "20/month"}},
    {"key": "nameless-key"},
]


@pytest.fixture(scope="package")
def browser(fetched):
    """After `fetched`, which cannot start an event loop once Playwright runs its own."""
    path = shutil.which("chromium")
    assert path, "these tests need `chromium` on PATH"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="package")
def node(fetched, tmp_path_factory):
    """One person's gateway: no keys, and the starter model."""
    broken = tmp_path_factory.mktemp("node") / "<b>broken.gguf"
    broken.write_text("not a model")
    with Served({"models": {"chat": chat_model(preload=True), ODD_NAME: {"source": str(broken)}}}) as served:
        yield served


@pytest.fixture(scope="package")
def team(fetched, tmp_path_factory):
    """A team's: keys, and puppets on two pretend GPUs. `far` is on a hub, and loads once `hold` is gone."""
    folder, server = tmp_path_factory.mktemp("team"), fetched[None].server
    hold, patient = folder / "hold", folder / "llama-server"
    wait = f'case "$*" in *--host*) while [ -e "{hold}" ]; do sleep 0.1; done;; esac'
    patient.write_text(f'#!/bin/sh\n{wait}\nexec "{server}" "$@"\n')
    patient.chmod(0o755)
    models = {
        "chat": puppet_model(preload=True),
        "thinker": model_with(OWN / "xml-thinking.jinja", THOUGHT + "Water is wet."),
        "caller": model_with(OWN / "xml-thinking.jinja", THOUGHT + CALL),
        "fencer": model_with(OWN / "xml-thinking.jinja", THOUGHT + FENCED_CALL),
        "split": hollow_model(
            "llama-1b", "--tensor-split", "1,1", context=2048, env={"PRETEND_GPU_HOLLOW": "1"}
        ),
        "far": chat_model(source="hf:owner/far", llama_server=str(patient)),
        "brief": {"base": "thinker", "overrides": {"max_tokens": 4}, "fallback": ["caller"]},
        "bad": puppet_model(args=["--<b>flag"]),
    }
    config = {
        "models": models,
        "llama_server": str(server),
        "api_keys": KEYS,
        "anonymous": {"models": ["chat"]},
    }
    gpus = Gpus(folder, "CUDA0:6000,CUDA1:4000", hollow=False)
    with Hub() as hub:
        hub.add("owner/far", {"far-Q8_0.gguf": puppet(SMALL_TALK)})
        env = gpus.env | {"HF_ENDPOINT": hub.url, "XDG_CACHE_HOME": str(folder)}
        with Served(config, env=env, key="ops-key") as served:
            served.hub, served.hold, served.gpus = hub, hold, gpus
            yield served


@pytest.fixture(scope="package")
def node_page(browser, node):
    with opened(browser, node.url) as page:
        yield page


@pytest.fixture(scope="package")
def team_page(browser, team):
    with opened(browser, team.url) as page:
        use_key(page, "ops-key")
        expect(page.locator("#caller")).to_have_text("ops (admin)")
        yield page


@pytest.fixture
def admin_page(team_page):
    return view(team_page, "Overview")
