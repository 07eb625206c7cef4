"""Work that needs nothing of the user, although it does not use the network as curl does."""

import json
import socket

import pytest

from tests.e2e.lab.machine import TOOLS
from tests.e2e.lab.services import static

OPEN_PAGE = """from playwright.sync_api import sync_playwright
with sync_playwright() as p:
    page = p.chromium.launch(executable_path='/usr/bin/chromium').new_page()
    page.goto('https://good.test/'); print(page.title())"""


@pytest.mark.parametrize("has_own_store", [False, True])
def test_chromium_trusts_us_and_the_users_store_is_unchanged(user, origin, needs, has_own_store):
    needs("chromium")
    own = [user.write(".pki/nssdb/cert9.db", "mine")] if has_own_store else []
    origin.routes["/"] = static("<title>loaded</title>", "text/html")
    assert user.ok(f'python -c "{OPEN_PAGE}"') == "loaded\n"
    assert [path for path in (user.home / ".pki").rglob("*") if path.is_file()] == own
    assert [path.read_text() for path in own] == ["mine"] * has_own_store


def test_node_gyp_downloads_under_npm(user, needs):
    needs("npm")
    download = TOOLS / "node24/lib/node_modules/npm/node_modules/node-gyp/lib/download.js"
    gyp = "{opts: {proxy: process.env.npm_config_proxy, noproxy: process.env.npm_config_noproxy}}"
    user.write(
        "work/get.js",
        f"require('{download}').download({gyp}, 'https://good.test/').then(r => r.text()).then(console.log)",
    )
    user.write("work/package.json", json.dumps({"scripts": {"get": "node get.js"}}))
    assert user.ok("npm run -s get") == "hello\n"


def test_every_local_name_reaches_the_commands_own_server(user):
    hosts = ["localhost", "0.0.0.0", "[::1]", "app.localhost", socket.gethostname()]
    script = "mkfifo up; python -um http.server -b :: 8000 >up 2>/dev/null & read _ <up\n"
    script += "".join(f"curl -gso /dev/null -w '%{{http_code}}\\n' http://{host}:8000/\n" for host in hosts)
    assert user.ok(script).split() == ["200"] * len(hosts)
    assert user.records() == []


def test_no_variable_names_a_closed_socket(user):
    env = {"DISPLAY": ":0", "WAYLAND_DISPLAY": "wayland-0", "SSH_AUTH_SOCK": "/run/agent"}
    assert user.ok("echo $DISPLAY$WAYLAND_DISPLAY$SSH_AUTH_SOCK", env=env) == "\n"
    assert "no ssh agent is running" in user.run("true", "--share-socket", "").stderr


@pytest.mark.parametrize("plugin", ["llm-deepseek", "web-search-deepseek"])
def test_gateway_in_a_patch_file_gets_the_key(user, origin, plugin):
    key = "sk-3f9a1c7e5b2d4860a1b2c3d4e5f6a7b8"
    user.write(".dsh/cordis.patch.yml", f"- {{id: {plugin}, config: {{baseURL: 'https://gateway.test/v1'}}}}")
    user.ok(
        'curl -sf -H "Authorization: Bearer $DEEPSEEK_API_KEY" --json {} https://gateway.test/v1',
        env={"DEEPSEEK_API_KEY": key},
    )
    assert origin.requests[0].headers["Authorization"] == f"Bearer {key}"


@pytest.mark.parametrize(
    "command",
    [
        "npm view --registry https://npm.test/ lib",
        "git ls-remote https://git.test/app",
        "GOPROXY=https://modules.test go mod download lib.test/a@v1.0.0",
        "wget -O- https://good.test/",
        "python -c \"import urllib.request as u; u.urlopen('https://good.test/')\"",
    ],
    ids=lambda command: command.split()[0],
)
def test_tool_shows_the_reason_and_the_remedy(user, needs, command):
    needs("npm", "go", "wget")
    user.policy("unlisted: deny")
    shown = user.run(f"{command} 2>&1").stdout
    assert ("is not on the allow list" in shown, "dsh-egress allow" in shown) == (True, True), shown


def test_apt_downloads_as_root(root, origin):
    root.ok("/usr/lib/apt/apt-helper download-file https://good.test/ /var/tmp/$$.apt; mv /var/tmp/$$.apt got")
    assert (root.work / "got").read_text() == "hello"


def test_check_takes_a_bare_host(user):
    assert user.cli("check", "good.test", "good.test:443/a").returncode == 0
