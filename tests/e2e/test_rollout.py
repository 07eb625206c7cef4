"""docs/rollout.md as it is printed, and what a signed policy holds against."""

import json
import re
import time
from datetime import datetime

import pytest
import yaml

from tests.e2e.lab.client import eventually
from tests.e2e.lab.machine import REPOSITORY
from tests.e2e.lab.model import scripted_model
from tests.e2e.lab.publisher import URL, Publisher
from tests.e2e.lab.receivers import Rsyslog

TEAMS = {"payments": 4301, "web": 4302}


def test_guide_takes_two_teams_to_an_enforced_policy(root, accounts, origin, network, world_ca, needs):
    """The one change to the page is that its week lasts 20 seconds."""
    needs("rsyslogd", "jq")
    guide = (REPOSITORY / "docs/rollout.md").read_text().replace("+7 days", "+20 seconds")
    sign, point, work, suggest, enforce, query = re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)
    for name in ("policy.yaml", "policy.yaml.sig", "feed.txt"):
        origin.routes[f"/{name}"] = lambda handler: handler.reply((root.work / handler.path[1:]).read_bytes())
    root.write("work/feed.txt", "# A feed\r\n0.0.0.0 malware.example.net\r\n")
    root.write("bin/sudo", '#!/bin/sh\nexec "$@"', 0o755)
    developers = {team: accounts(uid) for team, uid in TEAMS.items()}
    with open("/etc/passwd", "a") as passwd, open("/etc/group", "a") as group:
        passwd.writelines(f"{team}-dev:x:{uid}:{uid}::/home/{team}:/bin/sh\n" for team, uid in TEAMS.items())
        group.writelines(f"{team}:x:{uid}:\n" for team, uid in TEAMS.items())
    for team, account in developers.items():
        account.call("sh", "-c", f"git init -q; git remote add origin git@git.example.com:acme/{team}.git")

    def shell(account, script):
        result = account.call("bash", "-ec", script, env={"PATH": f"{root.home}/bin:{root.env['PATH']}"})
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def everyone_works():
        """By team, the verdicts on the docs, the malware and the partner."""
        assert all("Contact: security@example.com" in shell(account, work) for account in developers.values())
        return {team: " ".join(r["verdict"] for r in account.records()[-3:]) for team, account in developers.items()}

    siem = Rsyslog(root, network, world_ca, "siem.example.com")
    siem.start()
    shell(root, sign + point)
    assert everyone_works() == dict.fromkeys(TEAMS, "allow deny allow")
    eventually(lambda: len(siem.records()) == 6)
    siem.stop()
    assert "allow -> deny  POST partner.example.net/reports" in shell(root, suggest + enforce)
    assert everyone_works() == {"payments": "allow deny allow", "web": "allow deny deny"}
    ends = datetime.fromisoformat(re.findall(r"expires: (\S+Z)", (root.work / "policy.yaml").read_text())[0])
    time.sleep(max(0, ends.timestamp() - time.time()))
    siem.start()
    assert everyone_works() == dict.fromkeys(TEAMS, "allow deny deny")
    eventually(lambda: len(siem.records()) >= 18)
    size = developers["web"].records()[2]["bytes_out"]
    assert [line.split("\t") for line in shell(root, query).splitlines()] == [
        ["payments-dev", "git.example.com/acme/payments", "partner.example.net", str(2 * size)],
        ["web-dev", "git.example.com/acme/web", "partner.example.net", str(size)],
    ]
    assert "malware.example.net" not in {request.headers["Host"] for request in origin.requests}


@pytest.mark.parametrize(("host", "status"), [("docs.test", 0), ("paste.test", 3)])
def test_steps_of_the_ci_example_work(user, origin, needs, host, status):
    needs("dsh")
    steps = yaml.safe_load((REPOSITORY / "deploy/ci/github-actions.yaml").read_text())["jobs"]["agent"]["steps"]
    user.write("work/ci-policy.yaml", "version: 1\nunlisted: deny\nallow: [docs.test]")
    origin.routes["/chat/completions"] = scripted_model([f"curl -s https://{host}/"])
    env = {"DEEPSEEK_API_KEY": "sk-3f9a1c7e5b2d4860a1b2c3d4e5f6a7b8", "RUNNER_TEMP": str(user.home)}
    assert [user.call("bash", "-ec", step["run"], env=env).returncode for step in steps if "run" in step] == [status, 0]
    assert host in (user.home / "egress.html").read_text()


@pytest.fixture
def publisher(root, origin, organisation):
    made = Publisher(root, origin)
    made.point = lambda source="": organisation(
        f"source: {{url: '{URL}', keys: [{json.dumps((root.work / 'old.pub').read_text())}], {source}}}"
    )
    made.point()
    return made


@pytest.mark.parametrize(
    "flag", ["--dns=127.0.0.1", "--parent-proxy=127.0.0.1:{}", "--policy-poll=inf", "--audit-log=/dev/null"]
)
def test_setting_that_would_go_round_a_signed_policy_is_refused(root, publisher, local_origin, flag):
    publisher.publish(1, "")
    result = root.run("echo started", flag.format(local_origin.port))
    assert (result.returncode, "would loosen" in result.stderr, local_origin.connections) == (2, True, [])


def test_dead_https_proxy_does_not_keep_the_old_revision(root, publisher):
    publisher.publish(1, "")
    root.ok("true")
    publisher.publish(2, "deny: [bad.test]")
    result = root.run("curl -s https://bad.test/", env={"HTTPS_PROXY": "http://127.0.0.1:9"})
    assert ("denied_by_rule" in result.stdout, "HTTPS_PROXY is not used" in result.stderr) == (True, True)


def test_revision_that_names_a_dead_parent_does_not_keep_out_the_next(root, publisher):
    publisher.publish(1, "network: {parent_proxy: 'http://127.0.0.1:9'}")
    assert "parent proxy" in root.ok("curl -s https://good.test/")
    publisher.publish(2, "")
    assert root.ok("curl -s https://good.test/") == "hello"


@pytest.mark.parametrize(("source", "ours"), [("audience: web", "web"), ("", URL)])
@pytest.mark.parametrize("theirs", ["audience: payments", ""])
def test_another_teams_policy_is_rejected_and_makes_no_rollback_of_ours(root, publisher, source, ours, theirs):
    publisher.point(source)
    publisher.publish(2, f"audience: {ours}\ndeny: [bad.test]")
    root.ok("true")
    publisher.publish(40, theirs)
    result = root.cli("check", "https://bad.test/")
    assert (result.returncode, "its `audience` is" in result.stderr) == (1, True)
    publisher.publish(3, f"audience: {ours}")
    assert root.cli("check", "https://bad.test/").returncode == 0


def test_large_policy_on_a_slow_link_starts_and_is_not_downloaded_again(root, publisher, origin):
    def at_4_mbit(handler):
        body = publisher.files["/policy.yaml"]
        handler.start(200, {"Content-Length": len(body)})
        for at in range(0, len(body), 50_000):
            handler.wfile.write(body[at : at + 50_000])
            time.sleep(0.1)

    def downloads():
        return [request.path for request in origin.requests].count("/policy.yaml")

    names = "deny:\n" + "".join(f"  - host-{number}.feed.example.test\n" for number in range(100_000))
    publisher.publish(1, names)
    origin.routes["/policy.yaml"] = at_4_mbit
    for _ in range(2):
        assert (root.cli("check", "https://host-7.feed.example.test/").returncode, downloads()) == (1, 1)
    publisher.publish(2, names + "  - new.test")
    assert (root.cli("check", "https://new.test/").returncode, downloads()) == (0, 2)  # it did not wait


def test_list_that_does_not_match_its_digest_keeps_the_last_revision(root, publisher, origin):
    publisher.publish(1, "deny: [bad.test]")
    root.ok("true")
    origin.routes["/feed"] = lambda handler: handler.reply(b"other.test")
    publisher.publish(2, f"deny: [{{list: 'https://policy.test/feed', sha256: {'a' * 64}}}]")
    result = root.cli("check", "https://bad.test/")
    assert (result.returncode, "not what the policy says. Keeping revision 1" in result.stderr) == (1, True)
