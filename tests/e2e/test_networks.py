"""The networks that people really have, and `doctor` on each."""

import random
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest
import trustme

from tests.e2e.lab import network as net
from tests.e2e.lab.client import ask, eventually
from tests.e2e.lab.dns_server import NameServer
from tests.e2e.lab.machine import accepts
from tests.e2e.lab.origin import server_context

PASSWORD = "s3cret-of-the-parent"
PARENT = f"http://me:{PASSWORD}@{net.PRIVATE}:3128"


@pytest.fixture
def squid(accounts, network, world_ca, needs):
    """A company's proxy that wants a login. It gives the log of what it was asked."""
    needs("squid")
    account = accounts()
    account.home.chmod(0o777)
    digest = subprocess.run(["openssl", "passwd", "-apr1", PASSWORD], capture_output=True, text=True).stdout
    leaf = world_ca.issue_cert("parent.test").private_key_and_cert_chain_pem.bytes()
    config = f"""
        https_port 3129 tls-cert={account.write("leaf.pem", leaf, 0o644)}
        http_port 3128
        auth_param basic program /usr/lib/squid/basic_ncsa_auth {account.write("logins", f"me:{digest}", 0o644)}
        acl known proxy_auth REQUIRED
        http_access allow known
        logformat brief %rm %ru %un
        access_log stdio:{account.home}/access.log brief
        cache_log /dev/null
        pid_filename none
        pinger_enable off
        hosts_file {account.write("hosts", f"{net.PUBLIC} outside.test\n", 0o644)}
    """
    account.spawn(
        *network.enter_world,
        "unshare",
        "-m",
        "sh",
        "-c",
        f"mount -t tmpfs none /dev/shm; exec squid -N -f {account.write('squid.conf', config, 0o644)}",
    )
    eventually(lambda: accepts(3128, net.PRIVATE) and accepts(3129, net.PRIVATE))
    yield lambda: [
        line for line in (account.home / "access.log").read_text().splitlines() if line.startswith("CONNECT")
    ]
    account.close()


def test_parent_is_given_the_checked_address_and_the_command_never_sees_its_login(user, squid, origin, dns):
    dns.zone["wiki.test"] = [net.TAILSCALE]
    env = {"HTTPS_PROXY": PARENT, "http_proxy": PARENT, "MY_PROXY": PARENT, "NO_PROXY": "localhost, .direct.test"}
    script = "curl -s https://good.test/ http://good.test/ https://a.direct.test/ https://wiki.test/; cat /proc/[0-9]*/environ"
    out = user.ok(script, env=env)
    assert (out.startswith("hello" * 3), "non_public_address" in out, PASSWORD in out) == (True, True, False)
    eventually(lambda: sorted(squid()) == [f"CONNECT {net.PUBLIC}:{port} me" for port in (443, 80)])
    assert [seen.headers["Host"] for seen in origin.requests] == ["good.test", "good.test", "a.direct.test"]
    assert b"proxy-authorization" not in origin.everything().lower()


def test_resolution_is_left_to_the_parent_only_by_a_setting(user, squid, dns):
    dns.zone["outside.test"] = "NXDOMAIN"
    user.policy("deny: [bad.test]")
    assert "--parent-resolves" in user.ok("curl -s https://outside.test/", f"--parent-proxy={PARENT}")
    assert "--parent-resolves" in user.cli("doctor", "outside.test", f"--parent-proxy={PARENT}").stdout
    dns.queries.clear()
    out = user.ok(
        f"curl -s https://outside.test/ https://bad.test/ http://{net.PRIVATE}/",
        f"--parent-proxy={PARENT}",
        "--parent-resolves",
    )
    assert (out.startswith("hello"), "denied_by_rule" in out, "non_public_address" in out, dns.queries) == (
        True,
        True,
        True,
        [],
    )
    eventually(lambda: squid() == ["CONNECT outside.test:443 me"])


def test_wrong_login_to_the_parent_is_named_and_never_passed_on_as_407(user, squid):
    flag = f"--parent-proxy={PARENT.replace('s3', 'x')}"
    assert user.ok("curl -s -w '%{http_code}' https://good.test/", flag).endswith(
        'It wants a login: put user:password in its URL."}}\n502'
    )
    assert "It wants a login" in user.cli("doctor", flag).stdout


def test_tunnel_works_through_the_parent(user, squid, roots):
    user.policy("allow: [{host: opaque.test, inspect: false}]")
    assert user.ok(f"curl -s --cacert {roots} https://opaque.test/", f"--parent-proxy={PARENT}") == "hello"
    eventually(lambda: squid() == [f"CONNECT {net.PUBLIC}:443 me"])


@pytest.mark.parametrize("through", ["serve", "mitmdump"])
def test_parent_that_is_reached_over_tls(root, squid, origin, dns, roots, through):
    dns.zone |= dict.fromkeys(["parent.test", "impostor.test"], (net.PRIVATE,))
    root.policy("unlisted: allow\nallow: [{host: opaque.test, inspect: false}]")
    body, parent = random.Random(1).randbytes(5_000_000), f"https://me:{quote(PASSWORD, safe='')}@%s.test:3129"
    origin.routes["/echo"] = lambda handler: handler.reply(handler.seen.body)
    proxy = root.serve_without_a_pool(through=through, env={"HTTPS_PROXY": parent % "parent"})
    assert [proxy.post(f"{scheme}://good.test/echo", body).body == body for scheme in ("https", "http")] == [True] * 2
    with proxy.tls("opaque.test", ca_file=roots) as sock:
        assert ask(sock, "/echo", "opaque.test", "POST", body=body).body == body
    eventually(lambda: sorted(squid()) == [f"CONNECT {net.PUBLIC}:{port} me" for port in (443, 443, 80)])
    assert "internal error" not in proxy.output
    refused = root.serve(through=through, env={"HTTPS_PROXY": parent % "impostor"}).get("https://good.test/")
    assert ("The certificate of the parent proxy" in refused.error["message"], len(squid())) == (True, 3)


def test_companys_own_root(user, squid, origin):
    company = trustme.CA()
    origin.certificates["good.test"] = server_context(company, "good.test")
    env = {"HTTPS_PROXY": PARENT}
    doctor = user.cli("doctor", "good.test", env=env)
    assert (doctor.returncode, "--trust" in doctor.stdout) == (1, True)
    assert (
        user.ok("curl -s https://good.test/", f"--trust={user.write('company.pem', company.cert_pem.bytes())}", env=env)
        == "hello"
    )


def test_fake_ip_dns_is_refused_with_the_setting_that_mends_it(user, origin, dns):
    dns.zone |= dict.fromkeys(["good.test", "api.deepseek.com"], (net.FAKE_IP, "fdfe:dcba:9876::152"))
    assert "fake-IP DNS (Clash, Surge, sing-box), start with --fake-ip" in user.ok("curl -s https://good.test/")
    doctor = user.cli("doctor")
    assert (doctor.returncode, "--fake-ip" in doctor.stdout, origin.connections) == (1, True, [])
    out = user.ok(f"curl -s https://good.test/ http://{net.FAKE_IP}/", env={"DSH_EGRESS_FAKE_IP": "1"})
    assert (out.startswith("hello"), "non_public_address" in out, origin.connections) == (True, True, [net.FAKE_IP])


def test_split_dns_and_a_vpn_host_by_the_commands_that_are_suggested(user, network, origin, dns):
    vpn = NameServer(network, net.TAILSCALE, 5300)
    dns.zone["wiki.corp.test"], vpn.zone["wiki.corp.test"] = "NXDOMAIN", [net.TAILSCALE]
    assert "--dns DOMAIN=SERVER" in user.cli("doctor", "wiki.corp.test").stdout
    flag = f"--dns=corp.test={net.TAILSCALE}:5300"
    command = user.cli("doctor", "wiki.corp.test", flag).stdout.partition("Run: ")[2]
    assert user.call("sh", "-c", command).returncode == 0
    assert user.ok("curl -s https://wiki.corp.test/ https://good.test/", flag) == "hellohello"
    assert (origin.connections, set(vpn.queries)) == ([net.TAILSCALE, net.PUBLIC], {"wiki.corp.test"})


def test_dns_over_https(user, origin, dns):
    origin.routes["/dns-query"] = lambda handler: handler.reply(dns.answer(bytes(handler.seen.body)))
    assert user.ok("curl -s https://good.test/", f"--dns=https://{net.SECOND}/dns-query") == "hello"
    assert [seen.address for seen in origin.requests] == [net.SECOND, net.SECOND, net.PUBLIC]


def test_change_of_network_while_running(root, network, origin):
    proxy = root.serve()
    assert proxy.get("https://good.test/").status == 200
    NameServer(network, net.SECOND).zone["good.test"] = [net.SECOND]
    before = Path("/etc/resolv.conf").read_text()
    Path("/etc/resolv.conf").write_text(f"search corp.test\nnameserver {net.SECOND}\n")
    net.ip("addr add 44.128.0.77 dev eth0")
    try:
        eventually(lambda: proxy.get("https://good.test/") and origin.requests[-1].address == net.SECOND)
        assert proxy.get("http://44.128.0.77/").reason == "non_public_address"
    finally:
        Path("/etc/resolv.conf").write_text(before)
        net.ip("addr del 44.128.0.77/32 dev eth0")


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ([net.NAT64_PUBLIC], "DNS64"),
        ([net.PUBLIC6], "IPv6 only"),
        ([net.DEAD, net.PUBLIC], "first address is dead"),
        ("NXDOMAIN", "expected offline"),
    ],
)
def test_doctor_passes_and_names_what_it_found(user, origin, dns, answer, told):
    dns.zone["api.deepseek.com"] = answer
    result = user.cli("doctor")
    assert (result.returncode, told in result.stdout, origin.requests) == (0, True, []), result.stdout
    assert "ok    identity is removed" in result.stdout


def test_doctor_names_a_broken_policy_and_missing_confinement(root):
    forbidding = "echo 0 > /proc/sys/user/max_user_namespaces; dsh-egress doctor"
    result = root.call("unshare", "-Ur", "sh", "-c", forbidding)
    assert (result.returncode, "max_user_namespaces" in result.stdout) == (1, True)
    root.policy("alow: []")
    assert "policy.yaml:2: unknown key `alow`" in root.cli("doctor").stdout
