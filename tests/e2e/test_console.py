"""The console's page, in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.e2e.lab.asking import Console, make_repositories, push
from tests.e2e.lab.browser import open_page
from tests.e2e.lab.client import eventually
from tests.e2e.lab.dsh_web import DshWeb
from tests.e2e.lab.model import scripted_model, tool_results

KEY = {"DEEPSEEK_API_KEY": "sk-3f9a1c7e5b2d4860a1b2c3d4e5f6a7b8"}


@pytest.fixture
def page(needs):
    needs("chromium")
    with open_page(viewport={"width": 1180, "height": 820}) as opened:
        errors = []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
        assert errors == []


def test_push_from_dsh_web_is_approved_for_the_project_in_one_click(root, accounts, origin, page, needs):
    needs("dsh", "bwrap")
    make_repositories(root, accounts().home, origin)
    console = Console(root)
    page.goto(console.url)

    def start(*commands):
        origin.requests.clear()
        origin.routes["/chat/completions"] = scripted_model([f"{command}; echo status $?" for command in commands])
        web = DshWeb(root, env=KEY)
        web.prompt(root.work, "push it")
        return web

    web = start(push("app"))
    expect(page.locator(".question h3")).to_have_text("The agent wants to push to git.test/acme/app", timeout=30_000)
    expect(page).to_have_title("(1) dsh-egress")
    page.get_by_role("button", name="This project").click()
    assert "status 0" in eventually(lambda: tool_results(origin))[0]
    assert "refused 1x" not in web.stop()
    assert [record for record in root.records() if record["verdict"] == "deny"] == []

    web = start(push("app", "two"), push("other"))
    expect(page.locator(".question:not(.closed) h3")).to_have_text(
        "The agent wants to push to git.test/acme/other", timeout=30_000
    )
    assert "status 0" in tool_results(origin)[0]
    page.get_by_placeholder("Note for the model").fill("That one is public.")
    page.get_by_role("button", name="No", exact=True).click()
    assert "That one is public." in eventually(lambda: tool_results(origin)[1:])[0]
    web.stop()
    assert [record["verdict"] for record in root.records()].count("ask") == 2

    page.get_by_role("button", name="Revoke").click()
    expect(page.locator("#grants .empty")).to_be_visible()


def test_only_this_users_own_page_with_the_token_is_served(root, user):
    console = Console(root)
    others = [
        {"Authorization": "Bearer x"},
        {"Origin": "http://127.0.0.1:3080"},
        {"Origin": "null"},
        {"Host": "evil.test"},
    ]
    assert [console.status("/api/records", **headers) for headers in [{}, *others]] == [200, 403, 403, 403, 403]
    curl = ["curl", "-si", "-H", f"Authorization: Bearer {console.token}", f"{console.origin}/api/records"]
    assert " 403 " in user.call(*curl).stdout
    answered = root.call(*curl).stdout
    assert ("frame-ancestors 'none'" in answered, "cookie" in answered.lower()) == (True, False)
    port = console.origin.rpartition(":")[2]
    script = f"sleep 1; grep -rs {console.token} ~; curl -s --noproxy '' {console.origin}/"
    out = root.ok(script, "--allow", f"{{host: localhost, ports: [{port}], private: true}}")
    assert (console.token in out, "this proxy itself" in out) == (False, True)


def test_text_from_traffic_stays_text_and_a_key_answers(root, page):
    page.goto(Console(root).url)
    path = "/<img/src=x/onerror=alert(1)>/аcme"
    run = root.start_run(f"sleep 1; curl -s -d x --request-target '{path}' https://xn--pple-43d.test/")
    expect(page.locator(".question")).to_contain_text("/<img/src=x/onerror=alert(1)>/\\u0430cme")
    expect(page.locator(".question")).to_contain_text("may imitate another")
    expect(page.get_by_role("button", name="Allow once")).to_be_enabled()
    page.keyboard.press("y")
    assert (run.communicate(timeout=20)[0], page.locator("img").count()) == ("hello", 0)


def test_large_log_is_filtered_and_the_page_reconnects(root, page):
    usual = {
        "time": "2027-01-01T00:00:00.000Z",
        "verdict": "allow",
        "method": "GET",
        "port": 443,
        "run": "20270101-000000-0",
    }
    lines = (
        json.dumps(usual | {"host": f"h{number}.test", "path": "/\u202egnp.exe"}) + "\n" for number in range(100_000)
    )
    root.write(root.state / "audit.jsonl", "".join(lines))
    console = Console(root)
    page.goto(console.url)
    expect(page.locator("#allowed")).to_have_text("100,000", timeout=20_000)
    page.keyboard.press("/")
    page.keyboard.type("h77777.")
    expect(page.locator(".record .what")).to_have_text(["GET h77777.test/\\u202egnp.exe"])
    console.process.kill()
    expect(page.locator("#status")).to_contain_text("Reconnecting")
    assert Console(root).url == console.url
    expect(page.locator("#status")).to_have_text("Live")
