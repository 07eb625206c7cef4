"""DSH as people configure it, a whole task under the default policy, and another agent."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.e2e.lab.asking import listed, question
from tests.e2e.lab.browser import open_page
from tests.e2e.lab.client import eventually
from tests.e2e.lab.dsh_web import DshWeb
from tests.e2e.lab.machine import TOOLS, accepts, free_port
from tests.e2e.lab.model import ANSWER, scripted_model, tool_results
from tests.e2e.lab.services import npm_package, static

KEY, OTHER_KEY = "sk-3f9a1c7e5b2d4860a1b2c3d4e5f6a7b8", "ak-7c1e9b3d5f2a4680c9d8e7f6a5b4c3d2"


@pytest.fixture(autouse=True)
def real_dsh(needs):
    needs("dsh", "bwrap")


SCAFFOLD = """#!/usr/bin/env node
const fs = require('fs'); fs.mkdirSync('site')
fs.writeFileSync('site/package.json', JSON.stringify({scripts: {dev: 'node dev.js'}}))
fs.writeFileSync('site/dev.js', `require('http').createServer((_, r) => r.setHeader('content-type', 'text/html').end(
  '<title>' + require('native') + '</title><script src=https://cdn.test/lib.js></script>')).listen(5173)`)"""
NATIVE = """const fs = require('fs'), binary = __dirname + '/echo'
if (require.main === module) fetch('https://releases.test/echo').then(r => r.bytes()).then(b => fs.writeFileSync(binary, b, {mode: 0o755}))
else module.exports = require('child_process').execFileSync(binary, ['built']).toString().trim()"""
LOOK = """from playwright.sync_api import sync_playwright
with sync_playwright() as p:
    page = p.chromium.launch(executable_path='/usr/bin/chromium-headless-shell').new_page()
    page.goto('http://localhost:5173/'); print(page.title())"""


def test_dsh_scaffolds_installs_serves_and_checks_a_site_with_no_flag_and_no_refusal(user, origin, needs):
    needs("chromium-headless-shell")
    files = npm_package("create-site", "npm.test", SCAFFOLD, bin="index.js")
    files |= npm_package("native", "npm.test", NATIVE, scripts={"postinstall": "node index.js"})
    files |= {"/echo": Path("/bin/echo").read_bytes(), "/lib.js": b"document.title += ' and loaded'"}
    origin.routes |= {path: static(body) for path, body in files.items()}
    origin.routes["/-/npm/*"] = static("{}", "application/json")
    user.write(".npmrc", "registry=https://npm.test/\ncache=/tmp/npm-cache\nupdate-notifier=false\n")
    serve = "cd site; npm run dev >/dev/null & until curl -so /dev/null localhost:5173; do sleep 0.1; done"
    origin.routes["/chat/completions"] = scripted_model(
        ["npm create -y site", "cd site && npm install native", f'{serve}; python -c "{LOOK}"']
    )
    result = user.cli("run", "--", "dsh", "--profile", "headless", "task", env={"DEEPSEEK_API_KEY": KEY})
    assert ANSWER in result.stdout, result.stderr
    assert "built and loaded" in tool_results(origin)[-1], tool_results(origin)
    assert {r["verdict"] for r in user.records()} == {"allow"}, result.stderr


def test_on_a_desktop_the_page_has_its_own_workspace_picker(user, needs):
    needs("zenity", "chromium")
    web = DshWeb(user, env={"DISPLAY": ":0", "DEEPSEEK_API_KEY": KEY})
    with open_page() as page:
        page.goto(web.url)
        page.get_by_role("button", name="Continue").click()
        page.get_by_role("button", name="Choose workspace").first.click()
        page.get_by_role("dialog").get_by_text("work", exact=True).wait_for()
    web.stop()


@pytest.mark.parametrize("provider", ["opencode-go", "added-later"])
def test_provider_is_found_in_the_installed_catalogue(user, origin, provider):
    env, host = {"PROVIDER_KEY": OTHER_KEY}, "opencode.ai"
    if provider == "added-later":
        data = "npm/lib/dsh/node_modules/@earendil-works/pi-ai/dist/providers/data"
        user.write(f"{data}/{provider}.json", json.dumps({"api": {"m": {"baseUrl": "https://later.test/v1"}}}))
        env["PATH"], host = f"{user.write('npm/lib/dsh/bin/dsh', '', 0o755).parent}:{user.env['PATH']}", "later.test"
    user.write(".dsh/settings.yaml", f"llm-pi-ai: {{providers: {{{provider}: {{apiKeyEnv: PROVIDER_KEY}}}}}}")
    user.ok(f'curl -sf -H "Authorization: Bearer $PROVIDER_KEY" --json {{}} https://{host}/v1', env=env)
    assert origin.requests[0].headers["Authorization"] == f"Bearer {OTHER_KEY}"


def test_later_releases_keep_endpoints_in_the_profile_and_a_proxy_in_dotenv(user, origin):
    user.write(".dsh/settings.yaml.imported", "llm-deepseek: {baseURL: 'https://old.test'}")
    user.write(".dsh/profiles/web/cordis.patch.yml", "- {id: llm-deepseek, config: {baseURL: 'https://new.test'}}")
    user.write(".dsh/.env", "HTTPS_PROXY=http://parent.test:3128\n")
    post = 'curl -s -H "Authorization: Bearer $DEEPSEEK_API_KEY" --json {} https://new.test/ https://old.test/'
    result = user.run(post, env={"DEEPSEEK_API_KEY": KEY})
    assert [(r.headers["Host"], r.headers["Authorization"]) for r in origin.requests] == [("new.test", f"Bearer {KEY}")]
    assert "Give --parent-proxy" in result.stderr


def test_gateway_and_key_added_in_the_page_work_after_one_question(user, origin):
    origin.routes["/v1/chat/completions"] = scripted_model([])
    web = DshWeb(user, "--ask", env={"DEEPSEEK_API_KEY": KEY})
    web.call("credentials.set", ref="ACME_KEY", value=OTHER_KEY)
    web.call("settings.update", ns="llm-deepseek", patch={"baseURL": "https://acme.test/v1", "apiKeyEnv": "ACME_KEY"})
    eventually(lambda: "SHA-256" in question(user)["action"] and "acme.test" in question(user)["action"])
    web.prompt(user.work, "hello")
    [asked] = eventually(lambda: [one for one in listed(user, "pending") if one["waiting"]])
    user.cli("approvals", "grant", asked["id"], "--scope", "always")
    assert eventually(lambda: origin.requests)[0].headers["Authorization"] == f"Bearer {OTHER_KEY}"
    assert (listed(user, "pending"), "refused" in web.stop().replace("0 refused", "")) == ([], False)


@pytest.mark.parametrize(
    "launcher", ["npx -p @deepseek-ai/dsh dsh", "npm exec @deepseek-ai/dsh --", f"pnpm -C {TOOLS}/dsh exec dsh"]
)
def test_web_port_is_published_however_dsh_is_launched(user, launcher):
    port = free_port()
    user.write("work/package.json", "{}")
    (user.work / "node_modules").symlink_to(TOOLS / "dsh/node_modules")
    argv = [*user.program, "run", "--", *launcher.split(), "web", "--no-open", "--port", port]
    web = user.spawn(*argv, stdout=subprocess.PIPE, text=True, env={"npm_config_offline": "true"})
    assert any(re.search(rf":{port}", line) for line in web.stdout)
    assert accepts(port)


def codex_model(handler):
    """The Responses API. It has Codex print .env, and then finishes."""
    if handler.command != "POST":
        handler.reply(status=426)
        return
    has_run = b"function_call_output" in handler.seen.body
    call = {"type": "function_call", "call_id": "c", "name": "exec_command", "arguments": '{"cmd": "cat .env"}'}
    done = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}
    events = [
        {"type": "response.output_item.done", "item": done if has_run else call},
        {"type": "response.completed", "response": {"id": "r"}},
    ]
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    handler.reply(body.encode(), headers={"Content-Type": "text/event-stream"})


def test_codex_works_with_its_key_swapped_and_secrets_redacted(user, origin):
    origin.routes["/v1/responses"] = codex_model
    user.write("work/.env", f"STRIPE_KEY={OTHER_KEY}\n")
    codex = [TOOLS / "npm/node_modules/.bin/codex", "exec", "--skip-git-repo-check", "-m", "mock", "task"]
    result = user.cli("run", "--", *codex, env={"CODEX_API_KEY": KEY})
    assert ANSWER in result.stdout, result.stderr
    posts = [request for request in origin.requests if request.method == "POST"]
    assert {(r.headers["Host"], r.headers["Authorization"]) for r in posts} == {("api.openai.com", f"Bearer {KEY}")}
    assert b"STRIPE_KEY=[secret from STRIPE_KEY in .env removed" in posts[-1].body
    assert OTHER_KEY.encode() not in origin.everything()
