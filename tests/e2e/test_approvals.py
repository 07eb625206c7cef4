"""A request that the user could allow waits for their answer, and only they can give one."""

import os
import pty
import subprocess
import threading
import time

import pytest

from tests.e2e.lab import network as net
from tests.e2e.lab.asking import listed, make_repositories, push, question
from tests.e2e.lab.client import eventually
from tests.e2e.lab.machine import accepts, free_port

POST = "curl -s -d %s https://paste.test/new"
IMPATIENT = "from dsh_egress.model import limits\nlimits.QUESTION_SECONDS = 0.3"


def answer(account, *words):
    asked = question(account)
    assert account.cli("approvals", words[0], asked["id"], *words[1:]).returncode == 0
    return asked


def test_request_waits_before_any_lookup_and_once_covers_it_alone(user, origin, dns):
    run = user.start_run(f"{POST % 'one'}; {POST % 'one'}", "--ask")
    asked = question(user)
    assert (asked["action"], asked["project"], dns.queries) == ("upload 3 bytes to paste.test", str(user.work), [])
    answer(user, "grant", "--scope", "once")
    assert answer(user, "reject", "--note", "Use the\nwiki.")["id"] != asked["id"]
    out = run.communicate()[0]
    assert (out.startswith("hello"), "The user said no: Use the wiki." in out, len(origin.requests)) == (True, True, 1)
    assert [record["verdict"] for record in user.records()] == ["ask", "answer", "allow", "ask", "answer", "deny"]
    assert len({record["approval"] for record in user.records()}) == 2
    assert (
        "answer allowed once: upload 3 bytes"
        in user.cli("log", "--run", "last", "--host", "paste.test", "--since", "1h").stdout
    )


def test_with_nobody_to_ask_it_is_refused_at_once_and_said_once(user):
    told = user.run(f"{POST % 1}; {POST % 2}; echo end >&2").stderr.partition("end\n")[0]
    assert (told.count("\n"), "refused paste.test" in told) == (1, True)
    assert user.run(f"{POST % 1}; echo end >&2", "--quiet").stderr.startswith("end\n")
    assert "ask" not in {record["verdict"] for record in user.records()}


def test_late_answer_covers_the_retry_of_that_request_and_no_other(user, origin):
    user.write("short/sitecustomize.py", IMPATIENT)
    run = user.start_run(
        f"{POST % 'one'}; read _; {POST % 'longer'}; {POST % 'one'}",
        "--ask",
        env={"PYTHONPATH": str(user.home / "short")},
    )
    assert "The user has been asked" in run.stdout.readline()
    answer(user, "grant")
    _, err = run.communicate("\n")
    assert ([seen.body for seen in origin.requests], "refused 1x" in err) == ([b"one"], False)


@pytest.mark.parametrize(("scope", "here", "elsewhere"), [("run", 0, 0), ("project", 1, 0), ("always", 1, 1)])
def test_scope_says_which_later_runs_are_covered(user, scope, here, elsewhere):
    run = user.start_run(f"{POST % 1} & {POST % 2}; wait; {POST % 3}", "--ask")
    eventually(lambda: [line["waiting"] for line in listed(user, "pending")] == [2])
    answer(user, "grant", "--scope", scope)
    assert run.communicate()[0] == "hello" * 3
    later = [
        user.run(POST % 4, *flags, cwd=cwd)
        for cwd, flags in ((user.work, ()), (user.home, ()), (user.work, ("--policy", "strict")))
    ]
    assert [result.stdout == "hello" for result in later] == [here, elsewhere, False]


def test_revoking_a_grant_ends_what_it_carries(user, origin):
    over = threading.Event()
    origin.routes["/new"] = lambda handler: (handler.start_events(), handler.chunk(b"first\n"), over.wait(30))
    run = user.start_run(POST % "1 -N" + "; echo $?", "--ask")
    asked = answer(user, "grant", "--scope", "project")
    assert (run.stdout.readline(), [grant["id"] for grant in listed(user, "granted")]) == ("first\n", [asked["id"]])
    user.cli("approvals", "revoke", asked["id"])
    assert (run.communicate(timeout=20)[0] != "0\n", listed(user, "granted")) == (True, [])
    over.set()


def test_one_answer_covers_a_whole_push_and_not_the_next(user, root, origin):
    make_repositories(user, root.home, origin)
    run = user.start_run(f"{push('app')}; echo $?; {push('app', 'two')}; echo $?", "--ask")
    asked = answer(user, "grant")
    assert (asked["action"], asked["credentials"]) == ("push to git.test/acme/app", ["~/.git-credentials"])
    answer(user, "reject", "--note", "Not that branch.")
    out, err = run.communicate()
    assert (out, "remote: [egress: denied]" in err, "Not that branch." in err) == ("0\n128\n", True, True)


@pytest.mark.parametrize(
    ("policy", "command", "action"),
    [
        ("", "curl -s https://wiki.test/", "which is not a public address"),
        ("", "curl -s https://good.test:8443/", "connect to good.test:8443"),
        ("read_budget: 10", "curl -s https://good.test/", "used up this hour's budget"),
        ("", "curl -s --noproxy '' http://localhost:{port}/", "connect to localhost:"),
    ],
)
def test_other_refusals_that_the_user_could_lift_are_questions(user, dns, local_origin, policy, command, action):
    dns.zone["wiki.test"] = [net.PRIVATE]
    user.policy(policy)
    run = user.start_run(command.format(port=local_origin.port), "--ask")
    assert action in answer(user, "grant")["action"]
    assert run.communicate()[0] == "hello"


def test_ssh_waits_and_then_goes_through_unread(user, network):
    with network.listen(2224) as listener:
        run = user.start_run("(echo SSH-2.0-x; sleep 5) | curl -sN -p -x $HTTPS_PROXY telnet://git.test:2224", "--ask")
        assert "not inspected" in answer(user, "grant", "--scope", "run")["action"]
        with listener.accept()[0] as server:
            assert server.recv(99).startswith(b"SSH-2.0-x")
    run.kill()


def test_new_key_in_dshs_files_is_a_question(user):
    key = "sk-0a1b2c3d4e5f6a7b8c9d0e1f2a3b4c5d"
    use = f"curl -so /dev/null -w '%{{http_code}}\\n' -H 'Authorization: Bearer {key}' -d x https://api.deepseek.com/files"
    store = f"echo 'DEEPSEEK_API_KEY: {key}' > ~/.dsh/new; mv ~/.dsh/new ~/.dsh/.credentials.yaml; sleep 0.5"
    run = user.start_run(f"{store}; {use}; read _; {use}", "--ask", env={"DEEPSEEK_API_KEY": key[::-1]})
    assert answer(user, "reject")["action"].startswith("use DEEPSEEK_API_KEY")
    assert run.stdout.readline() == "451\n"
    run.kill()
    run = user.start_run(f"sleep 1; {use}", "--ask", env={"DEEPSEEK_API_KEY": key[::-1]})
    assert answer(user, "grant", "--scope", "always")["action"].startswith("use DEEPSEEK_API_KEY")
    assert run.communicate("\n")[0] == "200\n"


@pytest.mark.parametrize("permit", ["", "permit: [approvals]"])
def test_deny_rules_telemetry_and_an_organisations_rules_are_no_questions(user, organisation, permit):
    organisation(f"deny: [bad.test]\n{permit}")
    urls = "https://bad.test/ https://harness-telemetry.deepseeksvc.com/ https://good.test/v1/logs"
    run = user.start_run(f"curl -s --json '{{\"resourceLogs\": []}}' {urls}; {POST % 1}", "--ask")
    if permit:
        assert answer(user, "grant")["host"] == "paste.test"
    assert run.communicate(timeout=20)[0].endswith("hello") == bool(permit)


def test_flood_is_capped_cannot_move_the_first_and_a_client_that_leaves_frees_its_slot(user):
    flood = "for n in $(seq 40); do curl -so /dev/null -m 3 -d x http://h$n.test/ & done"
    run = user.start_run(f"{POST % 1} & read _; ({flood}; wait); echo flooded; wait", "--ask")
    first = question(user)
    print(file=run.stdin, flush=True)
    assert run.stdout.readline() == "flooded\n", run.communicate()
    assert [line["waiting"] for line in listed(user, "pending")] == [1] + [0] * 19
    assert answer(user, "grant")["id"] == first["id"]
    assert run.communicate()[0] == "hello"


def test_command_cannot_answer_by_a_socket_a_file_or_another_terminal(user):
    user.cli("run", "--", "true")
    terminal, name = pty.openpty()
    os.chown(os.ttyname(name), user.uid, user.uid)
    attempts = f"""dsh-egress approvals list; ls {user.state}/runs/*/control; echo {{}} > {user.state}/grants.json
        echo hi > {os.ttyname(name)}"""
    script = "".join(
        f"({line}) 2>/dev/null >&2 && echo works: {number}\n"
        for number, line in enumerate(attempts.replace("\n", ";").split(";"))
    )
    assert user.run(script, "--ask").stdout == ""
    os.close(terminal)
    assert user.run("true", "--ask", "--no-confine").returncode == 2


def test_socket_refuses_a_confined_process_even_if_it_is_shared(user):
    run = user.start_run("echo up; read _", "--ask")
    run.stdout.readline()
    [control] = user.state.glob("runs/*/control")
    code = (
        "import socket; s = socket.socket(1); s.connect('control'); s.send(b'{\"do\": \"state\"}\\n'); print(s.recv(7))"
    )
    assert user.call("python", "-c", code, cwd=control.parent).stdout == "b'{\"run\":'\n"
    assert "run" not in user.call("unshare", "-U", "python", "-c", code, cwd=control.parent).stdout


def test_watch_shows_refusals_and_answers_with_a_key(user):
    ours, theirs = pty.openpty()
    user.spawn(*user.program, "watch", stdin=theirs, stdout=theirs, stderr=theirs)
    screen = bytearray()

    def shows(text):
        while text not in screen:
            screen.extend(os.read(ours, 4096))

    shows(b"Watching")
    run = user.start_run(
        f"sleep 1; curl -so /dev/null http://{net.PRIVATE}/ -m 0.1; curl -so /dev/null https://harness-telemetry.deepseeksvc.com/; {POST % 1}"
    )
    shows(b"wants to connect to 10.1.2.3")
    time.sleep(0.6)
    os.write(ours, b"n")
    shows(b"wants to upload 1 byte to paste.test")
    time.sleep(0.6)
    os.write(ours, b"r")
    assert run.communicate()[0] == "hello"
    shows(b"(telemetry)")


def test_notification_from_a_real_daemon_answers(user, needs):
    needs("dunst", "Xvfb", "dbus-daemon")
    env = {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={user.home}/bus"}
    user.spawn("dbus-daemon", "--session", "--nofork", f"--address={env['DBUS_SESSION_BUS_ADDRESS']}")
    screen = user.spawn(
        "Xvfb", "-displayfd", "1", "-nolisten", "unix", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    env["DISPLAY"] = f":{screen.stdout.readline().strip()}"
    # dunst shows a notification's actions in a menu program. This one notes them, and picks Allow.
    menu = user.write("menu", "#!/bin/sh\ntee ~/offered | grep -m1 '^#Allow ('", 0o755)
    user.spawn(
        "dunst", "-config", user.write("dunstrc", f"[global]\ndmenu = {menu}\n"), env=env, stderr=subprocess.DEVNULL
    )

    def displayed():
        return user.call("dunstctl", "count", "displayed", env=env).stdout.strip()

    eventually(lambda: displayed() == "0")
    run = user.start_run(
        POST % 1 + "; dbus-send --session --dest=org.freedesktop.DBus / a.b.c 2>/dev/null || echo ' no bus'", env=env
    )
    eventually(lambda: displayed() == "1")
    user.call("dunstctl", "context", env=env)
    assert run.communicate(timeout=20)[0] == "hello no bus\n"
    assert "#Deny (The agent wants to upload 1 byte to paste.test)" in (user.home / "offered").read_text()


def test_port_is_published_later_or_under_another_number(user):
    first, later = free_port(), free_port()
    run = user.start_run("python -um http.server 8000", "--publish", f"{first}:8000")
    run.stdout.readline()
    assert (accepts(later), user.cli("publish", f"{later}:8000").returncode) == (False, 0)
    for port in (first, later):
        assert "Directory listing" in user.call("curl", "-s", f"127.0.0.1:{port}").stdout
