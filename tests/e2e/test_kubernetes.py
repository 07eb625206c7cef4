"""The chart, its alerts and its dashboard, with real helm, promtool and Prometheus."""

import json
import re
import subprocess
import urllib.parse
import urllib.request

import bcrypt
import kubernetes_validate
import pytest
import trustme
import yaml

from tests.e2e.lab import network as net
from tests.e2e.lab.client import Client, eventually
from tests.e2e.lab.machine import REPOSITORY, accepts, free_port
from tests.planted import b64

CHART = REPOSITORY / "deploy/helm/dsh-egress"


@pytest.fixture(autouse=True)
def real_tools(needs):
    needs("helm", "promtool", "prometheus")


def chart(account, *values):
    result = account.call("helm", "template", CHART, "--kube-version=1.32.0", *(f"--set={value}" for value in values))
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def pod_of(objects, kind):
    return next(item for item in objects if item["kind"] == kind)["spec"]["template"]["spec"]


@pytest.mark.parametrize("values", ["variant=sidecar", "monitoring.enabled=true,secrets.clients=logins"])
def test_chart_fits_the_schemas_and_all_that_it_names_exists(root, values):
    objects = chart(root, values)
    for item in objects:
        if "coreos" not in item["apiVersion"]:
            kubernetes_validate.validate(item, "1.32", strict=True)
    maps = {item["metadata"]["name"] for item in objects if item["kind"] == "ConfigMap"}
    assert set(re.findall(r'"configMap(?:Ref)?": \{"name": "(.*?)"', json.dumps(objects))) <= maps
    by_kind = {item["kind"]: item for item in objects}
    if monitor := by_kind.get("ServiceMonitor"):
        assert monitor["spec"]["selector"]["matchLabels"] == by_kind["Service"]["metadata"]["labels"]
        assert monitor["spec"]["endpoints"][0]["port"] in [port["name"] for port in by_kind["Service"]["spec"]["ports"]]
        assert by_kind["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert root.call("helm", "template", CHART, "--kube-version=1.32.0", "--set=variant=other").returncode == 1


def test_kustomize_files_and_the_sbom_are_what_is_generated(root):
    assert root.call("python", REPOSITORY / "scripts/derive.py", root.work, "helm").returncode == 0
    made = {path.relative_to(root.work): path.read_text() for path in root.work.rglob("*.*")}
    assert (len(made), made) == (10, {name: (REPOSITORY / name).read_text() for name in made})


@pytest.mark.parametrize("address", ["10.96.0.7", "[fd00:10:96::7]"])
def test_gateway_serves_an_agent_of_either_family(root, user, network, address):
    """The world's namespace plays the agent's pod, and the machine's the gateway's."""
    objects, bare = chart(root), address.strip("[]")
    [proxy], [agent] = (pod_of(objects, kind)["containers"] for kind in ("Deployment", "Job"))
    subprocess.run(["ip", "addr", "add", bare, "dev", "eth0"], check=True)
    try:
        gateway = root.spawn(*root.program, *proxy["args"], env={x["name"]: x["value"] for x in proxy["env"]})
        eventually(lambda: accepts(8899))
        source = net.PRIVATE6 if ":" in bare else net.PRIVATE
        root.write("bin/dsh", f"#!/bin/sh\nexec curl -s --interface {source} http://good.test/", 0o755)
        env = {"DSH_EGRESS_PORT": f"tcp://{address}:8899", "PATH": f"{root.home}/bin:{root.env['PATH']}"}
        assert root.call(*network.enter_world, *agent["command"], *agent["args"], env=env).stdout == "hello"
        assert eventually(root.records)[0]["machine"] == source
    finally:
        gateway.kill()
        subprocess.run(["ip", "addr", "del", bare, "dev", "eth0"], check=True, capture_output=True)


HEALTHY = {
    'up{job="dsh-egress"}': "1x30",
    'dsh_egress_decisions_total{reason="secret_detected"}': "4x30",
    'dsh_egress_decisions_total{reason="internal_error"}': "0x30",
    "dsh_egress_policy_rejected": "0x25 1x5",
    "dsh_egress_policy_expiry_timestamp_seconds": "0x30",
    "dsh_egress_ca_expiry_timestamp_seconds": "9000000x30",
    "dsh_egress_sink_backlog_bytes": "0x25 9000000x5",
}
FAULTS = {
    "DshEgressDown": "0x30",
    "DshEgressSecretDetected": "4x25 5x5",
    "DshEgressFailing": "0+1x30",
    "DshEgressPolicyRejected": "1x30",
    "DshEgressPolicyExpires": "500000x30",
    "DshEgressCaExpires": "2000000x30",
    "DshEgressSinkBehind": "9000000x30",
}


def test_each_alert_fires_for_its_fault_and_for_no_other(root):
    def case(series, firing):
        expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [query | {"exp_samples": expected}]}

    faults = zip(HEALTHY, FAULTS.items(), strict=True)
    tests = [case(HEALTHY, []), *(case(HEALTHY | {series: values}, [alert]) for series, (alert, values) in faults)]
    rules = CHART / "files/alerts.yaml"
    result = root.call(
        "promtool", "test", "rules", root.write("t.yaml", json.dumps({"rule_files": [str(rules)], "tests": tests}))
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r"alert: (\w+)", rules.read_text())) == set(FAULTS)


def test_every_query_of_the_dashboard_has_an_answer_in_prometheus(root):
    admin, web = free_port(), free_port()
    path = root.policy("expires: 2099-01-01\ndeny: [bad.test]\naudit: {sinks: ['http://localhost:9/']}")
    proxy = root.serve(f"--admin-listen=127.0.0.1:{admin}")
    scrape = {
        "job_name": "dsh-egress",
        "scrape_interval": "500ms",
        "static_configs": [{"targets": [f"127.0.0.1:{admin}"]}],
    }
    config = root.write("prometheus.yaml", json.dumps({"scrape_configs": [scrape]}))
    flags = [
        f"--config.file={config}",
        f"--storage.tsdb.path={root.home}/data",
        f"--web.listen-address=127.0.0.1:{web}",
    ]
    root.spawn("prometheus", *flags, stderr=subprocess.DEVNULL)

    def values(query):
        proxy.get("https://bad.test/"), proxy.get("https://good.test/")
        try:
            answer = json.load(
                urllib.request.urlopen(f"http://127.0.0.1:{web}/api/v1/query?query={urllib.parse.quote(query)}")
            )
        except OSError:
            return []
        return [float(one["value"][1]) for one in answer["data"]["result"] if one["value"][1] != "NaN"]

    for panel in json.loads((CHART / "files/dashboard.json").read_text())["panels"]:
        assert eventually(lambda x=panel: values(x["targets"][0]["expr"].replace("$__rate_interval", "1m")), 40)
    for name in set(re.findall(r"dsh_egress_\w+", (CHART / "files/alerts.yaml").read_text())):
        assert values(name), name
    assert values("dsh_egress_policy_rejected") == [0]
    path.write_text("broken")
    eventually(lambda: values("dsh_egress_policy_rejected") == [1] and values("dsh_egress_sink_backlog_bytes > 0"))


@pytest.mark.parametrize("workers", [1, 2])
def test_rotated_secrets_and_a_renewed_ca_are_taken_up_with_no_signal(root, origin, workers):
    def mount(number):
        """As the kubelet does it: a new directory, and one link that is replaced."""
        ca, hashed = trustme.CA(), bcrypt.hashpw(b"password%d" % number, bcrypt.gensalt(4)).decode()
        files = {
            "tls.crt": ca.cert_pem.bytes(),
            "tls.key": ca.private_key_pem.bytes(),
            "key": f"real-key-{number}-4f9a1c7e5b2d",
        }
        for name, content in (files | {"clients": f"ci:{hashed}"}).items():
            root.write(f"secrets/{number}/{name}", content)
        (root.home / "secrets/next").symlink_to(str(number))
        (root.home / "secrets/next").rename(data)

    def key_at_origin(number):
        client, login = Client(proxy.port, root.home / f"secrets/{number}/tls.crt"), b64(f"ci:password{number}")
        tunnel = client.tunnel
        client.tunnel = lambda authority: tunnel(authority, {"Proxy-Authorization": f"Basic {login}"})
        try:
            client.get("https://good.test/", {"Authorization": "Bearer dsh-egress-KEY-placeholder"})
        except (AssertionError, OSError):
            return None
        return origin.requests[-1].headers["Authorization"]

    data = root.home / "secrets/data"
    mount(1)
    root.policy(f"credentials: [{{variable: KEY, file: {data}/key, hosts: [good.test]}}]")
    flags = [f"--ca-cert={data}/tls.crt", f"--ca-key={data}/tls.key", f"--clients-file={data}/clients"]
    proxy = root.serve(*flags, f"--workers={workers}")
    assert key_at_origin(1) == "Bearer real-key-1-4f9a1c7e5b2d"
    mount(2)
    eventually(lambda: {key_at_origin(2) for _ in range(10)} == {"Bearer real-key-2-4f9a1c7e5b2d"})
    assert (key_at_origin(1), proxy.ca_file.read_bytes()) == (None, (data / "tls.crt").read_bytes())
