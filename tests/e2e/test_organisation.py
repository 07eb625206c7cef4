"""One policy for a whole organisation: layers, reloading, and signed distribution."""

import json
import os
import re
import signal
from datetime import UTC, datetime, timedelta

import pytest

from tests.e2e.lab import network as net
from tests.e2e.lab.client import ask, eventually, read_reply, read_to_end, start_reply
from tests.e2e.lab.publisher import URL, Publisher

LOOSE = """version: 1
mode: report
unlisted: allow
allow: [bad.test, {host: wiki.test, private: true}, {host: good.test, ports: [22], inspect: false}]
privacy: {telemetry: allow, identity_headers: keep, collectors: [harness-telemetry.deepseeksvc.com]}
"""


def test_nothing_below_the_organisation_loosens_it(user, organisation, origin, dns):
    organisation("deny: [bad.test]")
    dns.zone["wiki.test"] = [net.PRIVATE]
    for name in (user.user_policy, "work/.dsh-egress.yaml", "work/flag.yaml"):
        user.write(name, LOOSE)
    urls = "https://bad.test/ https://wiki.test/ http://good.test:22/ https://harness-telemetry.deepseeksvc.com/"
    result = user.run(
        f"curl -s -H 'x-deepseek-harness-user-id: 1' {urls} https://good.test/", env={"DSH_EGRESS_POLICY": "flag.yaml"}
    )
    assert [r["reason"] for r in user.records()] == [
        "denied_by_rule",
        "non_public_address",
        "port_not_allowed",
        "telemetry",
        None,
    ]
    assert b"harness" not in origin.everything()
    assert (result.stderr.count("can only tighten"), "dsh-egress allow" in result.stdout) == (3, False)
    assert result.stdout.count("/etc/dsh-egress/policy.yaml") >= 3


@pytest.mark.parametrize("flag", ["--no-confine", "--fake-ip", "--parent-resolves", "--share-socket=/run/x"])
def test_organisation_can_forbid_loosening_settings(user, organisation, flag):
    organisation("launch: {require_confinement: true}")
    result = user.run("echo started", flag)
    assert (result.returncode, result.stdout, flag.partition("=")[0] in result.stderr) == (2, "", True)
    organisation("launch: {require_confinement: true}\npermit: [fake_ip]")
    assert user.ok("echo started", "--fake-ip") == "started\n"


@pytest.mark.parametrize(
    "fault", ["unreadable", "writable", "writable directory", "closed directory", "dangling", "owned", "empty"]
)
def test_untrustworthy_organisation_file_stops_the_start(user, organisation, fault):
    path = organisation("")
    {
        "unreadable": lambda: path.chmod(0o600),
        "writable": lambda: path.chmod(0o666),
        "writable directory": lambda: path.parent.chmod(0o777),
        "closed directory": lambda: path.parent.chmod(0o700),
        "dangling": lambda: (path.unlink(), path.symlink_to("gone")),
        "owned": lambda: os.chown(path, 4243, 0),
        "empty": lambda: path.write_text(""),
    }[fault]()
    result = user.run("echo started")
    assert (result.returncode, result.stdout, "/etc/dsh-egress" in result.stderr) == (2, "", True)


@pytest.mark.parametrize("through", ["serve", "mitmdump"])
@pytest.mark.parametrize("how", ["in place", "rename", "ConfigMap"])
def test_change_applies_to_open_connections_and_spares_allowed_streams(root, origin, roots, how, through):
    tunnel_rule = "allow: [{host: opaque.test, inspect: false}]"
    root.write("map/one/policy.yaml", f"version: 1\n{tunnel_rule}")
    root.write("map/two/policy.yaml", "version: 1\ndeny: [good.test]")
    (root.home / "map/data").symlink_to("one")
    path = root.home / "map/policy.yaml"
    path.symlink_to("data/policy.yaml")
    proxy = root.serve(through=through, env={"DSH_EGRESS_POLICY": str(path)})
    origin.routes["/events"] = lambda h: (
        h.start_events(),
        eventually(lambda: "in force" in proxy.output),
        h.chunk(b"on"),
        h.chunk(b""),
    )
    with (
        proxy.tls() as kept,
        proxy.tls("opaque.test", ca_file=roots) as tunnel,
        proxy.open("https://other.test/events") as stream,
    ):
        response = start_reply(stream)
        assert ask(kept).status == 200
        if how == "in place":
            path.write_text("version: 1\ndeny: [good.test]")
        elif how == "rename":
            (root.home / "map/two/policy.yaml").rename(path)
        else:
            (root.home / "map/next").symlink_to("two")
            (root.home / "map/next").rename(root.home / "map/data")
        assert read_to_end(tunnel) == b""
        assert (ask(kept).reason, response.read()) == ("denied_by_rule", b"on")


def test_broken_or_deleted_policy_keeps_the_last_good_one(root):
    path = root.policy("deny: [bad.test]")
    proxy = root.serve()
    for count, damage in enumerate((lambda: root.policy("deny: [*.x]"), lambda: path.write_text(""), path.unlink), 1):
        damage()
        eventually(lambda count=count: proxy.output.count("The last good policy stays in force") == count)
        assert proxy.get("https://bad.test/").reason == "denied_by_rule"
    root.policy("")
    proxy.process.send_signal(signal.SIGHUP)
    assert eventually(lambda: proxy.get("https://bad.test/").status == 200)


@pytest.fixture
def publisher(root, origin):
    return Publisher(root, origin)


def test_rollout_to_three_proxies(root, publisher):
    def start(number, *keys):
        flags = [f"--policy={URL}", "--policy-poll=0.1", *(f"--policy-key={key}.pub" for key in keys)]
        return root.serve(*flags, state=root.home / f"state{number}")

    def all_say(text):
        eventually(lambda: all(text in proxy.output for proxy in proxies))

    def statuses(host):
        return {proxy.get(f"https://{host}/").status for proxy in proxies}

    def restart(*keys):
        for proxy in proxies:
            proxy.process.kill()
        return [start(number, *keys) for number in range(3)]

    publisher.publish(1, "mode: report\nunlisted: deny")
    proxies = [start(number, "old", "new") for number in range(3)]
    assert statuses("work.test") == {200}
    eventually(lambda: publisher.unchanged)
    proxies[0].records(1)
    suggested = root.cli("policy", "suggest", f"--state-dir={proxies[0].state}").stdout.removeprefix("version: 1\n")

    publisher.publish(2, suggested)
    all_say("(revision 2)")
    assert (statuses("work.test"), statuses("other.test")) == ({200}, {451})

    publisher.files["/policy.yaml"] = publisher.files["/policy.yaml"].replace(b"deny", b"allow")
    all_say("does not match any trusted key")
    publisher.publish(2, "")
    all_say("revision 2 was seen before with other contents")
    publisher.publish(1, "")
    all_say("revision 1 is lower than 2")
    proxies = restart("old", "new")
    all_say("revision 1 is lower than 2")
    assert statuses("other.test") == {451}

    publisher.publish(3, "deny: [three.test]", key="new")
    all_say("(revision 3)")

    publisher.files = {}
    all_say("the server answered 503 for the policy. Keeping revision")
    proxies = restart("new")
    assert statuses("three.test") == {451}
    publisher.publish(9, "", key="old")
    all_say("does not match any trusted key")
    assert statuses("three.test") == {451}


# Kills the process inside its write of a policy, or just after it.
KILLS = """
import os, signal
step = os.environ["KILL_AT"]
real = getattr(os, step)
def fatal(*arguments):
    if step == "fsync":
        os.ftruncate(arguments[0], os.fstat(arguments[0]).st_size // 2)
    else:
        real(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)
setattr(os, step, fatal)
"""


@pytest.mark.parametrize(("step", "in_force"), [("fsync", "one.test"), ("replace", "two.test")])
def test_kill_during_an_update_leaves_one_whole_revision(root, publisher, step, in_force):
    flags = [f"--policy={URL}", "--policy-poll=0.1", "--policy-key=old.pub"]
    publisher.publish(1, "deny: [one.test]")
    root.serve(*flags).process.kill()
    root.write("kills/sitecustomize.py", KILLS)
    doomed = root.serve(*flags, env={"PYTHONPATH": str(root.home / "kills"), "KILL_AT": step})
    publisher.publish(2, "deny: [two.test]")
    assert doomed.process.wait(30) == -signal.SIGKILL
    publisher.files = {}
    proxy = root.serve(*flags)
    assert [host for host in ("one.test", "two.test") if proxy.get(f"https://{host}/").reason] == [in_force]
    publisher.publish(3, "deny: [three.test]")
    eventually(lambda: proxy.get("https://three.test/").reason)


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("down", "no earlier good copy"),
        ("hangs", "no answer within"),
        ("stranger", "trusted key"),
        ("no key", "--policy-key"),
        ("no revision", "`revision`"),
        ("http", "https://"),
        ("store", "stored copy"),
    ],
)
def test_nothing_starts_without_a_good_copy(root, publisher, origin, fault, told):
    flags = [
        f"--policy={URL.replace('https', 'http') if fault == 'http' else URL}",
        *["--policy-key=old.pub"] * (fault != "no key"),
    ]
    publisher.publish("" if fault == "no revision" else 1, "", "stranger" if fault == "stranger" else "old")
    if fault == "store":
        root.ok("true", *flags)
        [store] = root.state.glob("policies/*.json")
        store.write_text(json.dumps(json.loads(store.read_text()) | {"policy": "dmVyc2lvbjogMQ=="}))
    if fault in ("down", "store"):
        publisher.files = {}
    if fault == "hangs":
        origin.routes["/policy.yaml*"] = lambda handler: handler.rfile.read(1)
    result = root.run("echo started", *flags)
    assert (result.returncode, result.stdout, told in result.stderr) == (2, "", True), result.stderr


def test_expiry_is_warned_of_and_then_refuses_traffic(root, publisher):
    publisher.publish(1, "", expires=(datetime.now(UTC) + timedelta(seconds=3)).isoformat())
    proxy = root.serve(f"--policy={URL}", "--policy-key=old.pub", "--policy-poll=0.1")
    assert re.search("expires on|expired on", proxy.output)
    eventually(lambda: proxy.get("https://api.deepseek.com/").status == 451)
    assert "The policy expired on" in proxy.get("https://good.test/").error["message"]
    publisher.publish(2, "")
    assert eventually(lambda: proxy.get("https://good.test/").status == 200)


@pytest.mark.parametrize("how", ["list", "file"])
def test_removed_key_signs_nothing_more_in_a_running_proxy(root, publisher, organisation, how):
    source = "source: {url: '%s', keys: [%s.pub]}"
    directory = organisation(source % (URL, "old")).parent
    for name in ("old.pub", "new.pub"):
        (directory / name).write_bytes((root.work / name).read_bytes())
    publisher.publish(1, "deny: [bad.test]")
    proxy = root.serve("--policy-poll=0.1")
    organisation(source % (URL, "new")) if how == "list" else (directory / "new.pub").replace(directory / "old.pub")
    eventually(lambda: "The last good policy stays" in proxy.output)
    publisher.publish(2, "")
    asked = len(publisher.asked)
    eventually(lambda: len(publisher.asked) > asked + 4)
    assert proxy.get("https://bad.test/").status == 451
    publisher.publish(3, "", key="new")
    assert eventually(lambda: proxy.get("https://bad.test/").status == 200)


def test_another_state_directory_does_not_open_a_rollback(root, publisher):
    flags = [f"--policy={URL}", "--policy-key=both.pub"]
    root.write("work/both.pub", b"".join((root.work / name).read_bytes() for name in ("new.pub", "old.pub")))
    publisher.publish(5, "")
    root.ok("true", *flags)
    publisher.publish(1, "")
    assert "revision 1 is lower than 5" in root.run("true", *flags, f"--state-dir={root.home}/fresh").stderr


def test_stream_that_a_new_policy_cuts_does_not_look_whole(root, origin):
    origin.routes["/"] = lambda handler: (handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\npart"), handler.rfile.read(1))
    with root.serve().open("http://good.test/") as sock, start_reply(sock) as response:
        root.policy("deny: [good.test]")
        with pytest.raises(ConnectionResetError):
            response.read()


@pytest.mark.parametrize("through", ["serve", "mitmdump"])
def test_request_that_a_new_policy_refuses_before_its_answer_is_told_why(root, origin, through):
    origin.routes["/"] = lambda handler: handler.rfile.read(1)
    root.policy("")
    proxy = root.serve(through=through)
    with proxy.open("https://good.test/") as sock:
        eventually(lambda: origin.requests)
        root.policy("deny: [good.test]")
        assert read_reply(sock).reason == "denied_by_rule"
    assert [(record["status"], record["reason"]) for record in proxy.records(1)] == [(451, "denied_by_rule")]
    eventually(lambda: not origin.open)


def test_projects_policy_holds_in_its_subdirectories(root):
    root.write("work/.dsh-egress.yaml", "version: 1\ndeny: [bad.test]")
    for name in (".git", "a/b"):
        (root.work / name).mkdir(parents=True)
    assert root.cli("check", "https://bad.test/", cwd=root.work / "a/b").returncode == 1


def test_allow_writes_nothing_that_the_organisation_would_ignore(root, organisation):
    organisation("unlisted: deny")
    result = root.cli("allow", "wiki.test")
    assert (result.returncode, "Its owner can add" in result.stderr, root.user_policy.exists()) == (2, True, False)
