"""Real programs under `run`, with no set-up of their own, in a home that is full of credentials."""

import contextlib
import hashlib
import json
import subprocess
from pathlib import Path

import pytest

from tests.e2e.lab import network as net
from tests.e2e.lab import services
from tests.e2e.lab.client import eventually
from tests.e2e.lab.machine import TOOLS, accepts
from tests.e2e.lab.services import static, with_login
from tests.e2e.lab.websocket import echo_websocket
from tests.planted import b64, plant, value

GIT = "git -c user.name=me -c user.email=me@example.test -c credential.helper=store"


@pytest.fixture
def developer(user, origin):
    plant(user.home)
    origin.routes["/*"] = services.not_found
    origin.routes["/"] = static("hello")
    return user


def passed_through(account):
    """The hosts on record, none of which was refused."""
    assert [r for r in account.records() if r["verdict"] != "allow"] == []
    return {r["host"] for r in account.records()}


def follow_advice(account, result):
    command = result.stderr.partition("to allow it: ")[2].splitlines()[0]
    assert account.call("sh", "-c", command).returncode == 0
    return command


@contextlib.contextmanager
def bound(source, target):
    net.mount("--bind", source, target)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", target], check=True)


FETCH = "fetch('https://good.test/').then(r => r.text()).then(t => process.stdout.write(t))"
URLOPEN = "import urllib.request as u; print(u.urlopen('https://good.test/').read().decode(), end='')"


@pytest.mark.parametrize(
    "command",
    [
        "curl -sS https://good.test/",
        "curl -sS http://good.test/",
        "wget -qO- https://good.test/",
        "env -i wget -qO- https://good.test/",
        f'python -c "{URLOPEN}"',
        f'env -i "$(command -v python)" -c "{URLOPEN}"',
        f'node -e "{FETCH}"',
        f'{TOOLS}/node20/bin/node -e "{FETCH}"',
    ],
    ids=["curl", "curl http", "wget", "bare wget", "Python 3.13", "bare Python", "Node 24", "Node 20"],
)
def test_fetching(developer, needs, command):
    needs("wget", "node", f"{TOOLS}/node20/bin/node")
    developer.run("true")  # the first run lists DSH's endpoints
    result = developer.run(command)
    assert (result.stdout, result.stderr) == ("hello", "")
    assert passed_through(developer) == {"good.test"}


def test_git_clone_and_a_large_push(developer, root, origin):
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", root.home / "repo"], check=True)
    origin.routes["/*"] = with_login(services.git_http(root.home), "Basic " + b64(f"me:{value('git')}"))
    developer.policy("allow: [{host: git.test, access: send, paths: [/repo/info/refs, /repo/git-receive-pack]}]")
    out = developer.ok(f"""set -e; {GIT} clone -q https://git.test/repo one; cd one; head -c 40000000 /dev/urandom > big
        git add big; {GIT} commit -qm big; {GIT} push -q origin HEAD:main; {GIT} clone -q https://git.test/repo two
        cmp big two/big; echo same""")
    assert (out, passed_through(developer)) == ("same\n", {"git.test"})


@pytest.mark.parametrize(
    "install", ["npm install --no-audit --no-update-notifier", "pnpm add --config.update-notifier=false"]
)
def test_scoped_npm_package(developer, origin, needs, install):
    needs("pnpm")
    for path, body in services.npm_package("@acme/lib", "npm.test").items():
        origin.routes[path] = origin.routes[path.replace("%2f", "%2F")] = with_login(
            static(body, "application/json"), f"Bearer {value('npm')}"
        )
    developer.write("work/package.json", "{}")
    assert (
        developer.ok(f"{install} --registry https://npm.test/ @acme/lib >&2 && node -p 'require(\"@acme/lib\")'")
        == "from npm\n"
    )
    assert passed_through(developer) == {"npm.test"}
    assert developer.run("npm config get registry && pnpm config get registry").stderr == ""


@pytest.mark.parametrize("setting", ["cafile=/etc/ssl/certs/ca-certificates.crt", "ca=not-ours"])
def test_npm_gets_the_public_roots_only_once_a_tunnel_needs_them(user, origin, roots, setting):
    origin.routes["/-/ping"] = static("{}", "application/json")
    user.write("work/.npmrc", f"{setting}\nregistry=https://npm.test/\nfetch-retries=0\nupdate-notifier=false")
    user.policy("allow: [{host: git.test, ports: [22], inspect: false}]")
    script = 'while read _; do npm ping >&2; echo $? $(grep -c BEGIN "$npm_config_cafile"); done'
    with bound(roots, "/etc/ssl/certs/ca-certificates.crt"):
        process = user.start_run(script, env={"SSL_CERT_FILE": ""})

        def ping():
            print(file=process.stdin, flush=True)
            return process.stdout.readline()

        assert ping() == "0 1\n"
        user.policy("allow: [{host: npm.test, inspect: false}]")
        eventually(lambda: ping() == "0 2\n" and user.records()[-1]["method"] == "CONNECT")
        process.communicate("")
    assert list(user.state.glob("*.pem")) == []


@pytest.mark.parametrize(
    "install", ["PIP_CONFIG_FILE=/dev/null pip install --disable-pip-version-check", "uv pip install --no-config"]
)
def test_python_package(developer, origin, install):
    for path, body in services.python_package("acme").items():
        origin.routes[path] = with_login(static(body, "text/html"), "Basic " + b64(f"me:{value('netrc')}"))
    script = f"{install} --index-url https://files.corp.test/simple --target lib acme >&2 && python lib/acme.py"
    assert (developer.ok(script), passed_through(developer)) == ("from the index\n", {"files.corp.test"})


def test_cargo(developer, origin, needs):
    needs("cargo")
    crate = services.tarball(
        {"acme-1.0.0/Cargo.toml": '[package]\nname = "acme"\nversion = "1.0.0"', "acme-1.0.0/src/lib.rs": ""}
    )
    entry = {"name": "acme", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    origin.routes["/config.json"] = static('{"dl": "https://crates.test/dl"}')
    origin.routes |= {"/ac/me/acme": static(json.dumps(entry)), "/dl/acme/1.0.0/download": static(crate)}
    developer.write(
        "work/Cargo.toml", '[package]\nname = "app"\n[dependencies]\nacme = {version = "1", registry = "corp"}'
    )
    developer.write("work/src/lib.rs", "")
    developer.ok("CARGO_REGISTRIES_CORP_INDEX=sparse+https://crates.test/ cargo fetch")
    assert [path.read_bytes() for path in developer.home.rglob("acme-1.0.0.crate")] == [crate]
    assert passed_through(developer) == {"crates.test"}


@pytest.mark.parametrize("flags", [(), ("--no-confine",)], ids=str)
def test_maven(developer, origin, needs, flags):
    needs("mvn")
    parent = "<groupId>acme</groupId><artifactId>parent</artifactId><version>1</version>"
    project = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
    repository = "<repositories><repository><id>central</id><url>https://maven.test/</url></repository></repositories>"
    origin.routes["/acme/parent/1/parent-1.pom"] = static(project.format(parent))
    developer.write(
        "work/pom.xml", project.format(f"<parent>{parent}</parent><artifactId>app</artifactId>{repository}")
    )
    developer.write("work/empty.xml", "<settings/>")
    assert "BUILD SUCCESS" in developer.ok("mvn -B -gs empty.xml -Duser.home=$HOME validate", *flags)
    assert passed_through(developer) == {"maven.test"}


def test_gh_and_aws_send_their_credentials_home_but_not_into_a_gist(developer, origin, needs):
    needs("gh", "aws")
    origin.routes["/user"] = with_login(static('{"login": "me"}', "application/json"), f"token {value('gh')}")
    origin.routes["/key"] = static("")
    developer.policy("allow: [bucket.s3.eu-west-1.amazonaws.com]")
    env = {"GH_NO_UPDATE_NOTIFIER": "1", "AWS_DEFAULT_REGION": "eu-west-1"}
    developer.ok(
        "gh api user && echo data > f && aws s3 cp f s3://bucket/key && curl -sf $(aws s3 presign s3://bucket/key)",
        "--show-secret=aws",
        env=env,
    )
    assert origin.requests[1].headers["X-Amz-Security-Token"] == value("session")
    assert passed_through(developer) >= {"api.github.com", "bucket.s3.eu-west-1.amazonaws.com"}
    gist = developer.run("gh api gists -F 'files[a][content]'=@$HOME/.config/gh/hosts.yml", "--show-secret=gh", env=env)
    assert ("secret_detected" in gist.stdout, len(origin.requests)) == (True, 3)


def test_kubectl_works_with_the_rule_that_the_summary_gives(developer, origin, needs, roots):
    needs("kubectl")
    command = f"kubectl --certificate-authority {roots} get --raw /"
    assert follow_advice(developer, developer.run(command)) == "dsh-egress allow kube.test:443 --no-inspect"
    assert developer.ok(command) == "hello"


def test_websocket_from_node(developer, origin):
    origin.routes["/echo"] = echo_websocket
    developer.policy("allow: [good.test]")
    developer.write(
        "work/ws.js",
        """const ws = new WebSocket('wss://good.test/echo'); let n = 0
        ws.onopen = () => ws.send('one')
        ws.onmessage = e => { console.log(e.data); n++ ? ws.close() : setTimeout(() => ws.send('two'), 500) }""",
    )
    assert (developer.ok("node ws.js"), passed_through(developer)) == ("one\ntwo\n", {"good.test"})


def test_mcp_over_streamable_http(developer, root, network, needs):
    needs("dsh")
    [sdk] = (TOOLS / "dsh/node_modules/.pnpm").glob("@modelcontextprotocol+sdk@*/node_modules")
    program = Path(__file__).with_name("lab") / "mcp.cjs"
    root.spawn(*network.enter_world, "node", program, "serve", env={"NODE_PATH": str(sdk)})
    eventually(lambda: accepts(3001, net.PUBLIC))
    developer.policy("allow: [mcp.test:3001]")
    assert developer.ok(f"node {program} http://mcp.test:3001/", env={"NODE_PATH": str(sdk)}) == "progress\npong\n"
    assert passed_through(developer) == {"mcp.test"}


def test_git_over_ssh_fails_at_once_without_a_rule_and_works_with_it(developer, root, network, needs):
    needs("sshd")
    key = developer.write(".ssh/config", "").with_name("id_ed25519")
    for path in (key, root.home / "host"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    subprocess.run(["git", "init", "-q", "--bare", developer.home / "repo"], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    Path("/etc/ssh/ssh_config.d/company.conf").write_text("StrictHostKeyChecking accept-new\nUser tester\n")
    config = root.write("sshd_config", f"HostKey {root.home}/host\nAuthorizedKeysFile {key}.pub\nStrictModes no\n")
    root.spawn(*network.enter_world, "/usr/sbin/sshd", "-D", "-f", config)
    eventually(lambda: accepts(22, net.PUBLIC))
    clone = f"GIT_SSH_COMMAND='ssh -i {key}' git clone ssh://git.test{developer.home}/repo"
    refused = developer.run(clone)
    assert "[egress: denied] Port 22 is not allowed on git.test. For git, an https:// remote" in refused.stderr
    assert follow_advice(developer, refused) == "dsh-egress allow git.test:22 --no-inspect"
    developer.ok(clone)
    assert (developer.work / "repo/.git").is_dir()
