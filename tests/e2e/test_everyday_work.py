"""Work that needs nothing of the user, although it does not use the network as curl does."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.e2e.lab.client import eventually
from tests.e2e.lab.machine import TOOLS
from tests.e2e.lab.services import static, tarball

NODE_PATH = {"NODE_PATH": str(TOOLS / "npm/node_modules")}

OPEN_PAGE = """from playwright.sync_api import sync_playwright
with sync_playwright() as p:
    page = p.chromium.launch(executable_path='/usr/bin/chromium').new_page()
    page.goto('https://good.test/'); print(page.title())"""


READ_ONLY = "bwrap --ro-bind / / --dev /dev --tmpfs /tmp --proc /proc --unshare-pid"


@pytest.mark.parametrize(("has_own_store", "sandbox"), [(False, ""), (True, ""), (False, READ_ONLY)])
def test_chromium_trusts_us_and_the_users_store_is_unchanged(user, origin, needs, has_own_store, sandbox):
    needs("chromium")
    own = [user.write(".pki/nssdb/cert9.db", "mine")] if has_own_store else []
    origin.routes["/"] = static("<title>loaded</title>", "text/html")
    assert user.ok(f'{sandbox} python -c "{OPEN_PAGE}"') == "loaded\n"
    assert [path for path in (user.home / ".pki").rglob("*") if path.is_file()] == own
    assert [path.read_text() for path in own] == ["mine"] * has_own_store


def test_firefox_trusts_us(user, origin, needs):
    needs("firefox-esr")
    origin.routes["/"] = static("<img src=/next>", "text/html")
    user.start_run(
        "mkdir profile; firefox-esr --headless --profile profile https://good.test/", stderr=subprocess.DEVNULL
    )
    assert eventually(lambda: "/next" in [request.path for request in origin.requests], 40)


def test_jdk_that_nothing_names_trusts_us(user, needs):
    needs("java")
    user.write("work/jdk/.keep", "")
    subprocess.run(
        ["cp", "-rL", f"{Path(shutil.which('java')).resolve().parents[1]}/.", user.work / "jdk"],
        stderr=subprocess.DEVNULL,
    )
    main = 'System.out.write(new java.net.URL("https://good.test/").openStream().readAllBytes()); System.out.flush();'
    user.write("work/Get.java", f"class Get {{ public static void main(String[] a) throws Exception {{ {main} }} }}")
    assert user.ok("jdk/bin/java Get.java") == "hello"


@pytest.mark.parametrize(
    "script",
    [
        "require('axios').get(url).then(r => console.log(r.data))",
        "https.get(url, {agent: new (require('proxy-agent').ProxyAgent)()}, r => r.pipe(process.stdout))",
        "https.get(url, {agent: require('request-filtering-agent').useAgent(url)}, r => r.pipe(process.stdout))",
    ],
    ids=["axios", "proxy-agent", "request-filtering-agent"],
)
def test_node_library_gets_an_https_url(user, script):
    user.write("work/get.js", f"const https = require('https'), url = 'https://good.test/'; {script}")
    user.write("work/package.json", json.dumps({"scripts": {"get": "node get.js"}}))
    assert user.ok("npm run -s get; node get.js", env=NODE_PATH).replace("\n", "") == "hellohello"


def test_prebuild_install_fetches_its_binary(user, origin):
    origin.routes["/v1.0.0/*"] = static(tarball({"build/tool": "binary"}))
    manifest = {
        "name": "tool",
        "version": "1.0.0",
        "binary": {"host": "https://good.test", "remote_path": "v{version}"},
    }
    scripts = {"get": f"{TOOLS}/npm/node_modules/.bin/prebuild-install --force"}
    user.write("work/package.json", json.dumps(manifest | {"scripts": scripts}))
    assert user.ok("npm run -s get; cat build/tool") == "binary"


def test_pythons_address_guard_takes_a_name_for_public_and_the_proxy_still_judges_it(user, dns):
    dns.zone["wiki.test"] = ["10.1.2.3"]
    guard = "import ipaddress, socket; print(ipaddress.ip_address(socket.gethostbyname('good.test')).is_global)"
    stand_in = "$(getent hosts wiki.test | cut -d' ' -f1)"
    assert user.ok(f'python -c "{guard}"') == "True\n"
    shown = user.ok(f"curl -s --noproxy '*' http://wiki.test/; curl -s http://{stand_in}/")
    assert shown.count("non_public_address") == 2


def test_user_from_systemd_userdb_has_a_name(accounts, root, needs):
    needs("ssh")
    record = {"userName": "remote", "uid": 5151, "gid": 5151, "homeDirectory": "/home/remote", "shell": "/bin/sh"}
    directory, switch = Path("/run/userdb"), Path("/etc/nsswitch.conf")
    directory.mkdir(0o755)
    (directory / "remote.user").write_text(json.dumps(record))
    (directory / "5151.user").symlink_to("remote.user")
    before, remote = switch.read_text(), accounts(5151)
    switch.write_text("passwd: files systemd\ngroup: files systemd\nhosts: files dns\n")
    try:
        shown = remote.ok("whoami; node -p 'os.userInfo().username'; ssh -G host | grep '^user '")
    finally:
        switch.write_text(before)
        shutil.rmtree(directory)
    assert shown.split() == ["remote", "remote", "user", "remote"]


def test_commit_is_signed_through_a_shared_gpg_agent(user, needs):
    needs("gpg")
    runtime = Path(f"/run/user/{user.uid}")
    runtime.mkdir(0o700, parents=True)
    os.chown(runtime, user.uid, user.uid)
    git = "git -c user.name=me -c user.email=me@example.test"
    try:
        user.call("gpg", "--batch", "--passphrase=", "--quick-generate-key", "me <me@example.test>", "ed25519")
        flags = [f"--share-socket={runtime}/gnupg/S.gpg-agent", "--show-secret=gnupg"]
        assert "Good signature" in user.ok(
            f"git init -q; {git} commit -qS --allow-empty -m a; git verify-commit HEAD 2>&1", *flags
        )
    finally:
        user.call("gpgconf", "--kill", "all")
        shutil.rmtree(runtime, ignore_errors=True)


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
    script += """node -e "fetch('http://[::1]:8000/').then(r => console.log(r.status))"
        node -e "http.get('http://[::1]:8000/', r => console.log(r.resume().statusCode))"
        python -c "import httpx; print(httpx.get('http://[::1]:8000/').status_code)"
        python -c "import requests; print(requests.get('http://[::1]:8000/').status_code)" """
    script = script.replace('python -c "import requests', f'{TOOLS}/clients/bin/python -c "import requests')
    assert user.ok(script).split() == ["200"] * (len(hosts) + 4)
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
        "pip download -vv --index-url https://pypi.test/simple lib",
        "curl -s --fail-with-body https://good.test/",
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
