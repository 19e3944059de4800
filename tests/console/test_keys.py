"""Who sees what, and what is left once a key is gone."""

import os
import re
import signal

from playwright.sync_api import expect

from tests.console.browsing import chat, delayed, generate, opened, press, use_key, view
from tests.support.served import until


def test_a_wrong_key_changes_nothing_and_an_admin_sees_it_listed(browser, team, admin_page):
    with opened(browser, team.url) as page:
        form, models = page.locator("#key-form"), page.locator("#models .title strong")
        expect(page.locator("#notices")).to_contain_text("Without a key, you see only")
        for dismiss in (lambda: page.keyboard.press("Escape"), lambda: press(page, "Cancel")):
            use_key(page, "wrong-key")
            expect(page.locator("#key-reason")).to_contain_text("not valid")
            dismiss()
            expect(form).to_be_hidden()
            expect(models).to_be_visible()
            expect(models).to_have_text(["chat"])
        assert page.evaluate("sessionStorage.length") == 0
    team.post("/v1/messages", {}, headers={"Authorization": "Bearer wrong-key"})
    expect(admin_page.locator("#events li").first).to_contain_text(
        re.compile("invalid_api_key.*/v1/messages")
    )
    assert "wrong-key" not in admin_page.content()


def test_a_slow_sign_in_leaves_the_focus_where_the_user_has_put_it(browser, team):
    with opened(browser, team.url) as page:
        link = page.get_by_role("link", name="Manage", exact=True)
        with delayed(page, "**/status*", "GET"):
            use_key(page, "app-key")
            link.focus()
        expect(page.locator("#caller")).to_have_text("app")
        assert link.evaluate("(link) => link === document.activeElement")


def test_a_key_that_is_no_admins_is_told_what_it_does_not_see(browser, team, admin_page):
    good = team.config
    chat(team, model="of-another-key")
    with opened(browser, team.url) as page:
        use_key(page, "app-key")
        expect(view(page, "Manage").locator("#manage")).to_have_text(re.compile("with an admin's key"))
        expect(page.locator("#manage").get_by_role("button")).to_have_count(0)
        expect(page.locator("#scope")).to_be_hidden()
        expect(view(page, "Overview").locator("#scope")).to_be_visible()
        try:
            team.write_config(good | {"<b>mistake": 1})
            press(admin_page, "Reload config")
            expect(admin_page.locator("#toast")).to_contain_text(re.compile("not reloaded.*<b>mistake"))
            expect(admin_page.locator("#notices")).to_contain_text(re.compile("is faulty.*<b>mistake"))
            expect(page.locator("#notices")).to_contain_text(re.compile("is faulty.*sees only its own"))
            expect(page.locator("#alerts")).to_contain_text("Config ignored")
            expect(page.get_by_role("button", name=re.compile("load|Restart|Log", re.I))).to_have_count(0)
            for part in ("#events", "#notices", "#requests"):
                expect(page.locator(part)).not_to_contain_text(re.compile("mistake|of-another-key"))
            expect(page.locator("#events")).not_to_contain_text("None so far")
        finally:
            team.write_config(good)
        expect(admin_page.locator("#toast")).to_be_empty()  # with its cause
        press(admin_page, "Reload config")
        expect(admin_page.locator("#toast")).to_have_text("The config was reloaded")
        expect(admin_page.locator("#notices")).to_be_empty()

        # A key that is taken away leaves the view that anyone has.
        team.reconfigure(good | {"api_keys": good["api_keys"][:1]})
        try:
            expect(page.locator("#key-reason")).to_contain_text("not valid")
            expect(page.locator("#notices")).to_contain_text("Without a key")
        finally:
            team.reconfigure(good)


def test_forgetting_a_key_stops_its_answer_and_clears_what_it_saw(browser, team):
    with opened(browser, team.url) as page:
        use_key(page, "ops-key")
        expect(page.locator("#models")).to_contain_text("thinker")
        view(page, "Playground").locator("#model").select_option("chat")
        expect(generate(page, "Grammar", 'root ::= "hush"')).to_contain_text("Finished")
        press(page, "Forget key")
        expect(page.locator("#notices")).to_contain_text("Without a key")
        assert not re.search("hush|thinker", page.content() + page.locator("#source").input_value())
        assert page.evaluate("sessionStorage.length") == 0

        use_key(page, "app-key")
        expect(page.locator("#caller")).to_have_text("app")
        page.locator("#model").select_option("chat")
        (pid,) = team.pids("chat")
        os.kill(pid, signal.SIGSTOP)  # so that the answer lasts
        try:
            with page.expect_request("**/chat/completions") as sent:
                generate(page, "Grammar", "")
            until(lambda: team.http.get("/requests?key=app&code=running").json()["requests"])
            with page.expect_event("requestfailed", lambda request: request is sent.value):
                press(page, "Forget key")
        finally:
            os.kill(pid, signal.SIGCONT)
        until(lambda: team.http.get("/requests?key=app&code=client_closed").json()["requests"])
        expect(page.locator("#generate")).to_have_text("Generate")
        expect(page.locator("#answer, #ending")).to_have_text(["", ""])
