"""What deploy/ ships, run as far as one machine can run it."""

import asyncio
import json
import re
import subprocess
import sys

import kubernetes_validate
import pytest
import trustme
import yaml

from tests.e2e.lab import network as net
from tests.e2e.lab import streams
from tests.e2e.lab.client import Client, eventually
from tests.e2e.lab.dns_server import NameServer
from tests.e2e.lab.machine import REPOSITORY, TOOLS, accepts, free_port
from tests.e2e.lab.model import ANSWER, scripted_model
from tests.e2e.lab.origin import server_context

DEPLOY = REPOSITORY / "deploy"
KEY = "sk-5d1e8b7a3c2f49608e7d6c5b4a392817"


def rendered(account, variant):
    result = account.call("kubectl", "kustomize", DEPLOY / "kubernetes" / variant)
    assert result.returncode == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))


def environment(objects, container):
    maps = {item["metadata"]["name"]: item.get("data") for item in objects if item["kind"] == "ConfigMap"}
    env = dict(maps[container["envFrom"][0]["configMapRef"]["name"]])
    for entry in container.get("env", []):
        env[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], entry["value"])
    return env


@pytest.mark.parametrize("variant", ["sidecar", "gateway"])
def test_manifests_fit_the_schemas_and_give_the_agent_no_key(root, needs, variant):
    needs("kubectl")
    objects = rendered(root, variant)
    for item in objects:
        kubernetes_validate.validate(item, "1.32", strict=True)
    [pod] = [item["spec"]["template"]["spec"] for item in objects if item["kind"] == "Job"]
    mounted = {mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
    assert [volume["secret"]["items"] for volume in pod["volumes"] if volume["name"] in mounted] == [
        [{"key": "tls.crt", "path": "ca.pem"}]
    ]
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(objects[0] | {"speck": {}}, "1.32", strict=True)


def test_compose_file_leaves_the_agent_only_the_proxy(root, needs):
    needs("docker-compose")
    result = root.call(
        "docker-compose",
        "-f",
        DEPLOY / "compose.yaml",
        "config",
        "--format=json",
        env={"DEEPSEEK_API_KEY": KEY, "WORKSPACE": "/srv"},
    )
    assert result.returncode == 0, result.stderr
    config = json.loads(result.stdout)
    agent = config["services"]["dsh"]
    assert [config["networks"][name]["internal"] for name in agent["networks"]] == [True]
    assert ({volume["source"] for volume in agent["volumes"]}, KEY in str(agent)) == ({"certificate", "/srv"}, False)


def test_systemd_unit_is_valid_and_hardened(root, needs):
    needs("systemd-analyze")
    text = (
        (DEPLOY / "systemd/dsh-egress.service").read_text().replace("/opt/dsh-egress/bin/dsh-egress", root.program[0])
    )
    unit = root.write("dsh-egress.service", text, 0o644)
    verified = root.call("systemd-analyze", "verify", unit)
    assert (verified.returncode, "dsh-egress" in verified.stderr) == (0, False), verified.stderr
    assert root.call("systemd-analyze", "security", "--offline=true", "--threshold=20", unit).returncode == 0


def test_sidecars_packet_rules_leave_the_agent_only_the_proxy(
    root, user, accounts, network, origin, dns, needs, organisation
):
    """The machine's namespace plays the pod, with the rules, variables and policy that kustomize renders."""
    needs("nft", "kubectl", "dsh")
    objects = rendered(root, "sidecar")
    [pod] = [item["spec"]["template"]["spec"] for item in objects if item["kind"] == "Job"]
    files = {name: text for item in objects if item["kind"] == "ConfigMap" for name, text in item["data"].items()}
    sidecar, ca = accounts(pod["initContainers"][1]["securityContext"]["runAsUser"]), trustme.CA()
    secrets = {
        "ca/tls.crt": ca.cert_pem.bytes(),
        "ca/tls.key": ca.private_key_pem.bytes(),
        "keys/DEEPSEEK_API_KEY": KEY,
    }
    for name, content in secrets.items():
        sidecar.write(name, content)
    directory = organisation(files["policy.yaml"].replace("version: 1", "")).parent
    (directory / "credentials.yaml").write_text(files["credentials.yaml"].replace("/secrets", str(sidecar.home)))
    sidecar_env = {
        k: v.replace("/secrets", str(sidecar.home)) for k, v in environment(objects, pod["initContainers"][1]).items()
    }
    user.write("ca.pem", ca.cert_pem.bytes())
    agent_env = {
        k: v.replace("/etc/dsh-egress-ca", str(user.home))
        for k, v in environment(objects, pod["containers"][0]).items()
    }
    direct = f"""curl -s -m 5 http://{net.PUBLIC}/; curl -gs -m 5 'http://[{net.PUBLIC6}]/'; getent hosts marker.test >/dev/null
        python -c 'import dns.query as q, dns.message as m; q.udp(m.make_query("udp.test", "A"), "{net.SECOND}", 2, 5301)'"""
    other_udp = NameServer(network, net.SECOND, 5301)
    assert (user.call("sh", "-c", direct).stdout, "marker.test" in dns.queries, other_udp.queries) == (
        "hellohello",
        True,
        ["udp.test"],
    )
    for server in (origin, dns, other_udp):
        server.reset()

    try:
        for _ in ("first start", "restart"):
            subprocess.run(["nft", "-f", "-"], input=files["rules.nft"], text=True, check=True)
        assert user.call("sh", "-c", direct).stdout == ""
        assert (origin.connections, dns.queries, other_udp.queries) == ([], [], [])
        proxy = sidecar.spawn(*sidecar.program, "serve", env=sidecar_env, stdout=subprocess.PIPE)
        eventually(lambda: accepts(8899))
        assert root.call(*network.enter_world, "curl", "-s", f"http://{net.MACHINE}:8898/readyz").stdout == "ready\n"
        origin.routes["/chat/completions"] = scripted_model(["curl -s https://six.test/"])
        dns.zone["six.test"] = [net.PUBLIC6]
        env = agent_env | {"DSH_TELEMETRY_MODE": "FULL", "DSH_TELEMETRY_DISABLED": ""}
        assert ANSWER in user.call("dsh", "--profile", "headless", "task", env=env).stdout
        assert {r.headers["Host"] for r in origin.requests} == {"api.deepseek.com", "six.test"}
        assert origin.requests[0].headers["Authorization"] == f"Bearer {KEY}"
        assert json.loads(proxy.stdout.readline())["host"] == "api.deepseek.com"
    finally:
        sidecar.close()
        subprocess.run(["nft", "flush", "ruleset"], check=True)


def test_replicas_behind_haproxy_restart_in_turn_with_no_stream_cut(root, network, world_ca, needs):
    needs("haproxy")
    ca, front, ports, admins = trustme.CA(), free_port(), [free_port(), free_port()], [free_port(), free_port()]
    flags = [
        f"--ca-cert={root.write('ca.crt', ca.cert_pem.bytes())}",
        f"--ca-key={root.write('ca.key', ca.private_key_pem.bytes())}",
    ]
    root.policy("allow: [good.test:9444]")
    servers = "".join(
        f"  server s{port} 127.0.0.1:{port} check port {admin} inter 100 rise 1 fall 1\n"
        for port, admin in zip(ports, admins, strict=True)
    )
    config = (DEPLOY / "haproxy.cfg").read_text().replace(":8899\n", f":{front}\n", 1).partition("  server ")[
        0
    ] + servers

    def start(number):
        where = [
            f"--listen=127.0.0.1:{ports[number]}",
            f"--admin-listen=127.0.0.1:{admins[number]}",
            f"--state-dir={root.home}/{number}",
        ]
        process = root.spawn(*root.program, "serve", *where, *flags)
        log = root.home / f"{number}/audit.jsonl"
        eventually(lambda: accepts(ports[number]))
        return process, log

    replicas = [start(0), start(1)]
    root.spawn("haproxy", "-db", "-f", root.write("haproxy.cfg", config))
    eventually(lambda: accepts(front))

    def restart_in_turn():
        for number in (0, 1, 0, 1):
            size = replicas[number][1].stat().st_size
            eventually(lambda log=replicas[number][1], size=size: log.stat().st_size > size)
            replicas[number][0].terminate()
            assert replicas[number][0].wait(30) == 0
            replicas[number] = start(number)
            size = replicas[number][1].stat().st_size
            eventually(lambda log=replicas[number][1], size=size: log.stat().st_size > size)

    async def main():
        tls, counts = streams.trusting(root.home / "ca.crt"), []
        async with await streams.serve_events(network.listen(9444), server_context(world_ca, "good.test"), 20, 0.02):
            restarts = asyncio.create_task(asyncio.to_thread(restart_in_turn))

            async def client():
                while not restarts.done():
                    counts.append(await streams.count_events(front, "good.test:9444", tls))

            await asyncio.gather(restarts, *(client() for _ in range(20)))
        return counts

    assert set(asyncio.run(main())) == {20}


@pytest.mark.timeout(900)
def test_image_builds_and_runs_read_only_as_non_root(root, roots, needs, origin):
    needs("podman", "runc")
    podman = [
        "podman",
        f"--root={root.home}/storage",
        f"--runroot={root.home}/run",
        "--runtime=runc",
        "--cgroup-manager=cgroupfs",
        "--events-backend=none",
    ]
    limits = ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"]

    def call(*words):
        result = root.call(*podman, *words, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    build = [
        "build",
        "--format=docker",
        "--network=host",
        *limits,
        "-f",
        DEPLOY / "Dockerfile",
        "--build-arg=BASE=localhost/base",
    ]
    build += [f"--volume={TOOLS}/wheels:/wheels:ro", "--build-arg=PIP_NO_INDEX=1", "--build-arg=PIP_FIND_LINKS=/wheels"]
    try:
        call(
            "import",
            "--change",
            "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin",
            TOOLS / "base-image.tar",
            "localhost/base",
        )
        call(*build, "-t", "dsh-egress", REPOSITORY)
        call(*build, "-t", "rules", "--target=rules", REPOSITORY)
        hardened = [
            *limits,
            "--read-only",
            "--read-only-tmpfs=false",
            "--cap-drop=ALL",
            "--security-opt=no-new-privileges",
        ]
        call(
            "run",
            "--rm",
            *hardened,
            "--network=none",
            "--cap-add=NET_ADMIN",
            f"--volume={DEPLOY}/kubernetes/sidecar:/rules:ro",
            "rules",
            "/rules/rules.nft",
        )
        call(
            "run",
            "-d",
            "--name=proxy",
            *hardened,
            "--network=host",
            f"--volume={roots}:/roots.pem:ro",
            "--env=SSL_CERT_FILE=/roots.pem",
            "dsh-egress",
        )
        eventually(lambda: accepts(8899), 60)
        call("healthcheck", "run", "proxy")
        client = Client(8899, root.write("ca.pem", call("exec", "proxy", "cat", "/var/lib/dsh-egress/ca.pem")))
        assert [client.get(f"https://{host}/").status for host in ("good.test", net.PRIVATE)] == [200, 451]
        assert (
            call("exec", "proxy", "id", "-u"),
            "non_public_address" in call("exec", "proxy", "dsh-egress", "log"),
        ) == ("10899\n", True)
        call("stop", "proxy")
        assert call("inspect", "--format={{.State.ExitCode}}", "proxy") == "0\n"
    finally:
        root.call(*podman, "rm", "--all", "--force", "--volumes")
        subprocess.run(["umount", "--lazy", "--recursive", root.home / "storage/overlay"], capture_output=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_does_its_main_job(root, user, origin, needs, source):
    needs("dsh")
    root.home.chmod(0o755)
    copy = root.home / "copy"
    names = subprocess.run(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=REPOSITORY, capture_output=True
    ).stdout
    copy.mkdir()
    subprocess.run(
        f"tar --null -T - --ignore-failed-read -c | tar -x -C {copy}",
        shell=True,
        cwd=REPOSITORY,
        input=names,
        check=True,
    )
    commit = "git init -q && git add . && git -c user.name=me -c user.email=me@example.test commit -qm all"
    make, what = {"wheel": ("python -m build --no-isolation", "dist/*.whl"), "git": (commit, f"git+file://{copy}")}[
        source
    ]
    script = f"{make}; uv venv -q --offline --python {sys.executable} {root.home}/env; uv pip install -q --no-config --python {root.home}/env --offline --no-index --find-links {TOOLS}/wheels {what}"
    installed = root.call("sh", "-ec", f"{script}; cd ..; rm -rf copy", cwd=copy)
    assert installed.returncode == 0, installed.stderr
    origin.routes["/chat/completions"] = scripted_model(["echo hi"])
    for account in (root, user):
        account.program = [root.home / "env/bin/dsh-egress"]
        result = account.cli(
            "run", "--policy=strict", "--", "dsh", "--profile", "headless", "task", env={"DEEPSEEK_API_KEY": KEY}
        )
        assert (result.returncode, result.stdout.strip()) == (0, ANSWER), result.stderr
        assert account.cli("report", "--output=page.html").returncode == 0
    assert b"x-deepseek-harness" not in origin.everything().lower()
