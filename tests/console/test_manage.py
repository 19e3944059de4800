"""A new user's first visit: no config, no terminal, a phone in the dark, and only the keyboard."""

import asyncio
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from gateway.config.load import STARTER
from gateway.library.store import Store
from tests.console.browsing import PHONE, chat, delayed, fits_the_screen, opened, tab_to
from tests.support.models.hollow import hollow
from tests.support.models.puppet import SMALL_TALK, puppet
from tests.support.served import Served
from tests.support.services.hub import Hub

STARTER_NAME = STARTER.rpartition("/")[2]
STORED_KEY = "async () => (await import('./ui/shared/api.js')).storedKey.get()"


class Unconfigured(Served):
    program = ("-c", "from gateway.cli.main import main; main(['serve', '--port', '0'])")


@pytest.fixture(scope="module")
def fresh(fetched, tmp_path_factory):
    """With an empty cache, and a hub on which even the starter is a puppet."""
    folder = str(tmp_path_factory.mktemp("fresh"))
    with Hub() as hub, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub.add(STARTER.removeprefix("hf:"), {"starter-Q8_0.gguf": puppet("I am small.")})
        hub.add("owner/mine", {"mine-Q8_0.gguf": puppet(SMALL_TALK)})
        hub.add("owner/later", {"later-Q8_0.gguf": puppet(SMALL_TALK)})
        env = {"HF_ENDPOINT": hub.url, "XDG_CACHE_HOME": folder, "XDG_CONFIG_HOME": folder}
        env["LLAMA_GATEWAY_OLLAMA_REGISTRY"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with Unconfigured({}, env=env | {"LLAMA_GATEWAY_LLAMA_SERVER": str(fetched[None].server)}) as served:
            served.hub, served.cache = hub, folder
            yield served


@pytest.fixture(scope="module")
def page(browser, fresh):
    with opened(browser, fresh.url, **PHONE) as page:
        yield page


def activate(page, name, role="button"):
    tab_to(page, page.get_by_role(role, name=name, exact=True))
    assert fits_the_screen(page)
    page.keyboard.press("Enter")


def type_into(page, label, text):
    tab_to(page, page.get_by_label(label, exact=True))
    page.keyboard.press("Control+a")
    page.keyboard.type(text)


@contextmanager
def slowly_while_moving_on(page, pattern, method, toast):
    """The user tabs elsewhere while the block's request is on its way, and the focus must stay there."""
    link = page.get_by_role("link", name="Overview", exact=True)
    with delayed(page, pattern, method):
        yield
        tab_to(page, link)
    expect(page.locator("#toast")).to_contain_text(toast)
    assert link.evaluate("(link) => link === document.activeElement")


def test_a_model_is_added_chatted_with_and_removed(page, fresh):
    fit, row = page.locator("#fit"), page.locator("#library > li").filter(has_text="owner/mine")
    expect(page.locator("#started")).to_contain_text("The gateway started")
    expect(page.get_by_role("button", name="Reload config")).to_be_hidden()  # there is none
    activate(page, "Chat", "link")
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.locator("#chat-model option")).to_have_count(1)
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    activate(page, "Add a model of your own", "link")
    expect(page.get_by_label("Source", exact=True)).to_be_focused()
    type_into(page, "Source", "hf:owner/nothing\n")
    expect(fit.locator(".bad")).to_contain_text("owner/nothing")
    fresh.hub.add_start_of("owner/huge", "huge-Q8_0.gguf", hollow("llama-70b"), 2**23)
    fresh.hub.sizes["huge-Q8_0.gguf"] *= 20
    type_into(page, "Source", "hf:owner/huge\n")
    expect(fit.locator(".bad")).to_contain_text("GiB to download")
    expect(fit.get_by_role("button")).to_have_count(0)

    type_into(page, "Source", "owner/mine\n")
    activate(page, "Look for it on Hugging Face")
    expect(fit).to_contain_text(re.compile(r"mine fits.*CPU: [\d.]+ .iB of.*MiB to download"))
    assert "mine-Q8_0.gguf" not in fresh.hub.downloads
    fresh.hub.stall_on = "mine-Q8_0.gguf"
    try:
        with slowly_while_moving_on(page, "**/admin/models", "POST", "mine was added"):
            activate(page, "Download and add")
        expect(row).to_contain_text(re.compile(r"downloading.*[\d.]+ MiB of [\d.]+ MiB, \d+%"))
    finally:
        fresh.hub.resume.set()

    expect(row.get_by_role("link", name="Chat with mine")).to_be_visible()
    activate(page, "Chat", "link")
    expect(page.locator("#chat-model")).to_have_value("mine")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    expect(page.locator("#welcome")).to_be_hidden()
    for turn in range(3):
        type_into(page, "Message", f"Turn {turn}\n")
        expect(page.locator("#turns .figures")).to_have_count(turn + 1)
        expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator("#turns .markdown")).to_have_text([SMALL_TALK] * 3)
    expect(page.get_by_role("button", name="Retry")).to_be_in_viewport()

    activate(page, "Manage", "link")
    activate(page, f"Chat with {STARTER_NAME}", "link")
    expect(page.locator("#chat-model")).to_have_value(STARTER_NAME)
    activate(page, "Manage", "link")
    activate(page, "Remove mine")
    size = f"{puppet(SMALL_TALK).stat().st_size / 2**20:.1f}".removesuffix(".0")
    expect(page.get_by_role("dialog")).to_contain_text(f"That frees {size} MiB")
    page.keyboard.press("Escape")
    activate(page, "Remove mine")
    with slowly_while_moving_on(page, "**/admin/models/*", "DELETE", "mine was removed"):
        activate(page, "Remove")
    expect(page.locator("#toast")).to_have_text(f"mine was removed, which freed {size} MiB")
    expect(row).to_have_count(0)
    assert chat(fresh, model="mine").status_code == 404


def test_files_that_no_model_uses_are_served_without_a_download(page, fresh, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", fresh.hub.url)
    monkeypatch.setenv("XDG_CACHE_HOME", fresh.cache)
    with ThreadPoolExecutor(1) as pool:  # Playwright has this thread's event loop
        pool.submit(asyncio.run, Store().fetch("hf:owner/mine")).result()
    page.reload()
    activate(page, "Manage", "link")
    page.get_by_role("button", name="Serve hf:owner/mine").press("Enter")
    expect(page.locator("#fit")).to_contain_text(re.compile("mine fits.*Nothing to download"))


def test_the_first_key_signs_the_tab_in_and_another_is_made_used_and_revoked(page, fresh):
    def make(name):
        type_into(page, "Name of the new key", f"{name}\n")
        expect(page.get_by_role("dialog")).to_contain_text(f"The key of {name}")
        return page.locator("#secret-text").text_content()

    def status_with(secret):
        return fresh.http.get("/v1/models", headers={"Authorization": f"Bearer {secret}"}).status_code

    activate(page, "Manage", "link")
    expect(page.locator("#first-key")).to_be_visible()
    admin = make("me")
    expect(page.locator("#caller")).to_have_text("me (admin)")
    page.keyboard.press("Escape")
    expect(page.locator("#secret-text")).to_have_text(admin)
    activate(page, "Done")
    expect(page.locator("#keys")).to_contain_text("to revoke it, make another admin's key first")
    expect(page.get_by_role("button", name="Revoke me")).to_have_count(0)
    expect(page.locator("#first-key")).to_be_hidden()
    assert admin not in page.content() and fresh.http.get("/v1/models").status_code == 401

    type_into(page, "Request rate", "often")
    type_into(page, "Name of the new key", "app\n")
    expect(page.locator("#key-problem")).to_contain_text("rate")
    type_into(page, "Request rate", "60/m")
    page.get_by_label("Last day").fill("2020-01-01")
    type_into(page, "Name of the new key", "app\n")
    expect(page.locator("#key-problem")).to_contain_text("in the past")
    page.get_by_label("Last day").fill("2999-03-01")
    tab_to(page, page.get_by_role("checkbox", name=STARTER_NAME))
    page.keyboard.press("Space")
    secret = make("app")
    listed = fresh.http.get("/admin/keys", headers={"Authorization": f"Bearer {admin}"}).json()["keys"]
    assert [each["models"] for each in listed] == [None, [STARTER_NAME]]
    activate(page, "Use it in this tab")
    expect(page.locator("#caller")).to_have_text("app")
    activate(page, "Chat", "link")
    type_into(page, "Message", "Hello\n")
    expect(page.locator("#turns .markdown").last).to_have_text("I am small.")

    activate(page, "Forget key")
    type_into(page, "API key", f"{admin}\n")
    activate(page, "Manage", "link")
    expect(page.locator("#keys > li").filter(has_text="app")).to_contain_text(
        re.compile(f"{STARTER_NAME} · 60/m requests · until 3/[12]/2999")  # in the browser's time zone
    )
    assert status_with(secret) == 200
    activate(page, "Revoke app")
    with slowly_while_moving_on(page, "**/admin/keys/*", "DELETE", "app was revoked"):
        activate(page, "Revoke")
    expect(page.locator("#keys strong")).to_have_text(["me"])
    assert (status_with(secret), status_with(admin)) == (401, 200)


def test_a_model_can_still_be_added_once_there_is_a_key(page, fresh):
    fresh.hub.resume.clear()
    fresh.hub.stall_on = "later-Q8_0.gguf"
    try:
        type_into(page, "Source", "https://huggingface.co/owner/later/tree/main\n")
        activate(page, "Download and add")
        expect(page.locator("#library > li").get_by_text(re.compile(r"MiB, \d+%"))).to_be_in_viewport(ratio=1)
    finally:
        fresh.hub.resume.set()
    expect(page.get_by_role("link", name="Chat with later")).to_be_visible()

    admin = {"Authorization": f"Bearer {page.evaluate(STORED_KEY)}"}
    forwarded = admin | {"X-Forwarded-For": "192.0.2.1"}
    assert fresh.http.post("/admin/models", json={"source": "hf:a/b"}, headers=forwarded).status_code == 403
    user = fresh.http.post("/admin/keys", json={"name": "user"}, headers=admin).json()["key"]
    pulling = {"model": "hf.co/owner/mine", "stream": False}
    assert fresh.http.post("/api/pull", json=pulling, headers={"X-Api-Key": user}).status_code == 403
    assert "is the starter" in fresh.http.delete(f"/admin/models/{STARTER_NAME}", headers=admin).text


def test_a_message_that_stays_leaves_the_chats_input_free_and_gives_the_focus_back(page):
    activate(page, "Chat", "link")
    page.evaluate("async () => (await import('./ui/shared/toast.js')).showWarning('So', 'words '.repeat(30))")
    for control in ("#message", "#send"):
        page.locator(control).click(trial=True, timeout=5000)  # it fails if something covers it
    page.locator("#message").focus()
    page.get_by_role("button", name="Dismiss").press("Enter")
    expect(page.locator("#message")).to_be_focused()
