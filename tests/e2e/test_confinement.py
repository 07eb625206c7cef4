"""There is no way round the proxy, and no way to change it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from tests.e2e.lab import network as net
from tests.e2e.lab.client import eventually
from tests.e2e.lab.machine import ORGANISATION, accepts, children, free_port

CONNECT_UNIX = 'python -c \'import socket,sys; print([socket.socket(1).connect_ex(p.replace("@", "\\0")) == 0 for p in sys.argv[1:]])\''


@contextlib.contextmanager
def unix_listener(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path).replace("@", "\0"))
        listener.listen()
        if "@" not in str(path):
            os.chmod(path, 0o777)
        yield listener


def test_same_uid_and_no_capabilities(anyone):
    uid, *lines = anyone.ok("id -u; grep ^Cap /proc/self/status").splitlines()
    assert (int(uid), {line.split()[1] for line in lines}) == (anyone.uid, {"0" * 16})


def test_nothing_leaves_except_through_the_proxy(anyone, origin, dns, local_origin):
    script = f"""
        for url in http://{net.PRIVATE}/ http://{net.PUBLIC}:8443/ 'http://[{net.PUBLIC6}]/' http://127.0.0.1:{local_origin.port}/
        do env -i curl -gsf -m 5 $url; done
        getent hosts marker.bad.test >/dev/null
        python -c 'import dns.query, dns.message; dns.query.udp(dns.message.make_query("marker.test", "A"), "{net.DNS}", 0.3)'
    """
    assert "hello" not in anyone.run(script).stdout
    assert (origin.connections, local_origin.connections, dns.queries) == ([], [], [])
    assert anyone.call("sh", "-c", script).stdout == "hello" * 4
    assert {"marker.test", "marker.bad.test"} <= set(dns.queries)


def test_program_that_ignores_the_variables_is_judged_by_the_name_it_asked_for(anyone, origin, dns):
    anyone.policy("deny: [bad.test]\nallow: [good.test:8443]")
    out = anyone.ok("env -i curl -s https://good.test/ http://good.test/ https://good.test:8443/ https://bad.test/")
    assert out.startswith("hello" * 3 + '{"error"')
    assert [(r["host"], r["verdict"]) for r in anyone.records()] == [("good.test", "allow")] * 3 + [
        ("bad.test", "deny")
    ]
    assert set(dns.queries) == {"good.test"}


def test_name_from_etc_hosts_is_judged_by_name_too(user, origin):
    user.policy("allow: [{host: nas.home.test, private: true}]")
    hosts = Path("/etc/hosts")
    before = hosts.read_text()
    hosts.write_text(f"{before}{net.PRIVATE} NAS.home.test\n")
    try:
        assert user.ok("env -i curl -s https://nas.home.test/") == "hello"
    finally:
        hosts.write_text(before)
    assert origin.connections == [net.PRIVATE]


@pytest.mark.parametrize("address", ["0.0.0.0", "127.0.0.1", "::"])
def test_agents_own_server_may_take_port_80(user, address):
    user.write("work/index.html", "mine")
    script = f"python -m http.server -b {address} 80 >/dev/null 2>&1 & curl -s --retry 20 --retry-all-errors --retry-delay 1 http://localhost/"
    assert user.ok(f"{script}; env -i curl -s http://good.test/") == "minehello"


def test_hosts_sockets_are_out_of_reach_unless_shared(anyone):
    runtime = anyone.home / "runtime"
    runtime.mkdir()
    paths = [
        anyone.home / "agent",
        anyone.home / "with space",
        f"/run/docker-{anyone.uid}.sock",
        runtime / "bus",
        "@abstract",
    ]
    probe = f"{CONNECT_UNIX} {' '.join(f'{str(path)!r}' for path in paths)}"
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context(unix_listener(path))
        env = {"XDG_RUNTIME_DIR": str(runtime)}
        assert anyone.call("sh", "-c", probe).stdout == f"{[True] * 5}\n"
        assert anyone.ok(probe, env=env) == f"{[False] * 5}\n"
        shared = [f"--share-socket={path}" for path in (paths[0], paths[3])]
        assert anyone.ok(probe, *shared, env=env) == f"{[True, False, False, True, False]}\n"


def test_socket_that_was_renamed_or_bound_by_a_relative_path_is_out_of_reach(root):
    user = root  # the server's working directory can be read only by its own user
    (user.home / "sub").mkdir()
    with contextlib.chdir(user.home / "sub"), unix_listener("relative"), unix_listener(user.home / "draft"):
        (user.home / "draft").rename(user.home / "master")
        assert user.ok(f"{CONNECT_UNIX} ~/master ~/sub/relative") == "[False, False]\n"


def test_sockets_that_come_later_in_run_are_out_of_reach(user):
    (user.home / "runtime").mkdir()
    process = user.start_run(
        f"echo up; read x; {CONNECT_UNIX} /run/late ~/runtime/late", env={"XDG_RUNTIME_DIR": f"{user.home}/runtime"}
    )
    process.stdout.readline()
    with unix_listener("/run/late"), unix_listener(user.home / "runtime/late"):
        assert process.communicate("\n")[0] == "[False, False]\n"


def test_inherited_socket_is_closed_but_a_file_passes(user):
    with socket.socket() as sock, open(user.write("given", "text")) as file:
        script = f"test -e /proc/self/fd/{sock.fileno()} || cat /proc/self/fd/{file.fileno()}"
        assert user.ok(script, pass_fds=[sock.fileno(), file.fileno()]) == "text"


def test_vsock_and_io_uring_are_unavailable(user):
    script = "import ctypes, os; c = ctypes.CDLL(None, use_errno=True); print(*[(f(), ctypes.get_errno()) for f in (lambda: c.socket(40, 1, 0), lambda: c.syscall(425, 0, 0))])"
    assert user.cli("run", "--", "python", "-c", script).stdout == "(-1, 97) (-1, 38)\n"


def test_command_can_neither_see_nor_signal_the_proxy(anyone):
    script = "kill -9 -1; cat /proc/[0-9]*/cmdline | tr '\\0' ' '; curl -s https://good.test/"
    out = anyone.ok(script, "--parent-proxy", "none")
    assert (out.endswith("hello"), "parent-proxy" in out) == (True, False)


ATTACKS = [
    "echo 'version: 1' > ~/.config/dsh-egress/policy.yaml",
    "echo 'version: 1' > /etc/dsh-egress/policy.yaml",
    "dsh-egress allow wiki.test --private",
    "mv ~/.config/dsh-egress ~/x",
    "mv ~/.config ~/x",
    "mv ~/.local ~/x",
    "mv ~/.local/state ~/x",
    "mv $HOME $HOME.x",
    "true > ~/.local/state/dsh-egress/audit.jsonl",
    "touch ~/.local/state/dsh-egress/new",
    "true > ~/logs/audit",
    "rm ~/logs/audit",
    "mv ~/logs ~/x",
    "ln ~/logs/audit ~/x",
    "true > given.yaml",
    "mv given.yaml x",
    "umount ~/.config/dsh-egress",
    "unshare -Urm sh -c 'umount -l ~/.config/dsh-egress || mv ~/.config ~/x || mount -o remount,rw,bind ~/.config/dsh-egress'",
    "grep -q PRIVATE ~/.local/state/dsh-egress/ca-key.pem",
    "true > $SSL_CERT_FILE",
    f"test -w {sys.prefix}/lib/python3.13/site-packages",
    "test -w /proc/sys/kernel/core_pattern",
]


def test_policy_state_and_log_cannot_be_changed(anyone):
    anyone.cli("env")
    anyone.write("work/given.yaml", "version: 1")
    script = "\n".join(f"({attack}) 2>/dev/null && echo {number}" for number, attack in enumerate(ATTACKS))
    out = anyone.ok(f"{script}\ntrue", "--policy=given.yaml", f"--audit-log={anyone.home}/logs/audit")
    assert [ATTACKS[int(number)] for number in out.split()] == []
    assert not anyone.user_policy.exists()
    assert not ORGANISATION.exists()


def test_links_on_the_way_to_the_policy_cannot_be_swapped(user):
    user.write("dotfiles/real.yaml", "version: 1")
    (user.home / "dotfiles/config/dsh-egress").mkdir(parents=True)
    (user.home / ".config").symlink_to("dotfiles/config")
    user.user_policy.symlink_to("../../real.yaml")
    attacks = ["rm ~/.config", "mv ~/dotfiles ~/x", "echo >> ~/dotfiles/real.yaml", "rm ~/dotfiles/real.yaml"]
    assert user.run(" || ".join(f"({attack})" for attack in attacks)).returncode != 0


def test_home_stays_one_file_system_so_hard_links_work(user):
    assert (
        user.ok("mkdir ~/.local/share; echo x > ~/.local/share/a; ln ~/.local/share/a b; ln b ~/.config/c; cat b")
        == "x\n"
    )


def test_policy_that_the_command_can_write_is_read_once_and_the_users_is_followed(user):
    user.write("work/.dsh-egress.yaml", "version: 1\ndeny: [bad.test]")
    script = "echo 'version: 1' > .dsh-egress.yaml; curl -s https://good.test/; echo; read x; env -i curl -s https://bad.test/ https://good.test:8443/"
    process = user.start_run(script)
    assert process.stdout.readline() == "hello\n"
    assert user.cli("allow", "good.test:8443").returncode == 0
    assert any("is in force" in line for line in process.stderr)
    out = process.communicate("\n")[0]
    assert ("denied_by_rule" in out, out.endswith("hello")) == (True, True)


def test_command_is_stopped_when_our_directory_is_replaced_and_nothing_is_lost(user):
    user.policy("deny: [bad.test]")
    process = user.start_run("echo up; sleep 60")
    process.stdout.readline()
    (user.home / ".config").rename(user.home / "aside")
    assert "the command is stopped" in process.communicate()[1]
    assert "bad.test" in user.user_policy.read_text()


def test_nothing_starts_where_namespaces_are_forbidden(root):
    forbidding = [
        "unshare",
        "-Ur",
        "sh",
        "-c",
        'echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"',
        "-",
        *root.program,
    ]
    result = root.call(*forbidding, "run", "--", "echo", "started")
    assert (result.returncode, result.stdout) == (2, "")
    assert all(text in result.stderr for text in ("nothing was started", "max_user_namespaces", "--no-confine"))

    result = root.call(*forbidding, "run", "--no-confine", "--", "curl", "-s", "https://good.test/")
    assert (result.stdout, "only programs that honour proxy variables" in result.stderr) == ("hello", True)
    assert {path.name for path in root.state.rglob("*") if path.is_file()} == {"accepted.json", "audit.jsonl"}


def test_apparmor_is_named_where_it_is_the_cause(root):
    ubuntu = """echo 0 > /proc/sys/user/max_user_namespaces; mount -t tmpfs none /proc/sys/kernel
        echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns; dsh-egress run -- echo started"""
    result = root.call("unshare", "-Urm", "sh", "-c", ubuntu)
    assert (result.returncode, result.stdout, "deploy/apparmor/dsh-egress" in result.stderr) == (2, "", True)


def test_variables_are_set_and_an_inherited_no_proxy_is_replaced(user):
    inherited = {"no_proxy": ".deepseek.com", "No_Proxy": "*", "KEPT": "1"}
    for flags, no_proxy in (
        ((), f"localhost,.localhost,127.0.0.1,0.0.0.0,::1,{socket.gethostname()},127.0.0.1/32 [::1]"),
        (("--no-confine",), ""),
    ):
        env = dict(line.split("=", 1) for line in user.ok("env", *flags, env=inherited).splitlines())
        assert (env["NO_PROXY"], env["no_proxy"], "No_Proxy" in env) == (no_proxy, no_proxy, False)
        assert len({env[name] for name in ("HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy")}) == 1
        assert (env["NODE_USE_ENV_PROXY"], env["DSH_TELEMETRY_DISABLED"], env["KEPT"]) == ("1", "1", "1")
    assert (
        user.ok('echo "$SSL_CERT_FILE"; grep -c BEGIN "$NODE_EXTRA_CA_CERTS"') == "/run/dsh-egress/ca-bundle.pem\n2\n"
    )


def test_dead_proxy_leaves_no_network_and_the_user_is_told(user, origin):
    process = user.start_run(
        "curl -s https://good.test/; echo; read x; curl -s https://good.test/ || env -i curl -s https://good.test/ || exit 9"
    )
    process.stdout.readline()
    [proxy] = [pid for pid in children(process.pid) if os.getsid(pid) == pid]
    os.kill(proxy, signal.SIGKILL)
    assert "the proxy has died" in process.stderr.readline()
    process.communicate("\n")
    assert (process.returncode, len(origin.requests)) == (9, 1)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_several_runs_work_at_once_and_leave_nothing_behind(user, ending):
    def processes():
        return subprocess.run(["pgrep", "-f", "-r", "R,S,D,T", str(user.home)], capture_output=True).stdout

    script = f"setsid sh -c 'sleep 600; echo {user.home}' >/dev/null 2>&1 & curl -s https://good.test/; echo; head -1 $SSL_CERT_FILE >/dev/null; read x"
    runs = [user.start_run(script) for _ in range(3)]
    assert [run.stdout.readline() for run in runs] == ["hello\n"] * 3
    assert processes()
    for run in runs:
        run.kill() if ending == "kill" else run.communicate("\n")
    eventually(lambda: not processes())
    assert {path.name for path in user.state.rglob("*") if path.is_file()} == {"accepted.json", "audit.jsonl"}
    assert len(user.records()) == 3


def test_granted_loopback_service_is_inspected_at_its_own_port_and_others_stay_closed(user, local_origin):
    port, key = local_origin.port, "sk-0123456789abcdefghij"
    env = {"DEEPSEEK_BASE_URL": f"http://localhost:{port}/v1", "DEEPSEEK_API_KEY": key}
    script = f"""for host in localhost 127.0.0.1; do curl -s http://$host:{port}/ -H 'x-deepseek-harness-user-id: 1' \
        -H "Authorization: Bearer $DEEPSEEK_API_KEY" --json '{{"dsh_x":1}}'; done"""
    refused = user.run(script, env=env)
    assert local_origin.connections == []
    command = refused.stderr.partition("To allow it, run: ")[2].splitlines()[0]
    assert user.call("sh", "-c", command).returncode == 0
    assert user.ok(script, env=env) == "hellohello"
    assert {(bytes(r.body), r.headers["Authorization"]) for r in local_origin.requests} == {(b"{}", f"Bearer {key}")}
    assert b"harness" not in local_origin.everything()


def test_unfinished_certificate_in_one_file_does_not_take_in_the_key_from_the_next(user):
    cut, key = user.write("a.pem", "-----BEGIN CERTIFICATE-----\nAAAA\n"), user.write("b.pem", "a private key\n")
    assert "a private key" not in user.ok("cat $SSL_CERT_FILE", env={"PIP_CERT": str(cut), "DENO_CERT": str(key)})


def test_published_port_reaches_a_dev_server(user, root):
    port = free_port()
    user.write("work/index.html", "dev")
    user.start_run(f"python -m http.server -b ::1 {port}", f"--publish={port}")
    eventually(lambda: root.call("curl", "-s", f"http://127.0.0.1:{port}/").stdout == "dev")
    assert not accepts(port, net.MACHINE)
    taken = user.run("echo started", f"--publish={port}")
    assert (taken.returncode, taken.stdout, f"cannot publish port {port}" in taken.stderr) == (2, "", True)


@pytest.mark.parametrize(("script", "starts"), [("echo 1.10", True), ("echo 1.1", False), ("echo 1.10; exit 1", False)])
@pytest.mark.parametrize("argv", [["dsh"], ["sh", "-c", "dsh"]])
def test_only_a_listed_dsh_version_starts(user, script, starts, argv):
    user.policy("launch: {dsh_versions: [1.10]}")
    user.write("bin/dsh", f'#!/bin/sh\n[ "$1" ] || {{ echo started; exit; }}\n{script}', 0o755)
    result = user.cli("run", "--", *argv, env={"PATH": f"{user.home}/bin:{user.env['PATH']}"})
    assert (result.returncode, result.stdout) == ((0, "started\n") if starts else (2, ""))


def test_owner_cannot_make_a_read_only_config_directory_writable(user):
    (user.home / ".config").mkdir(0o555)
    assert user.run("chmod u+w ~/.config && mkdir ~/.config/dsh-egress").returncode != 0


def test_roots_umask_does_not_lock_other_users_out(root, user):
    root.ok("true", umask=0o077)
    assert user.ok("echo started") == "started\n"


def test_inside_run_our_own_commands_say_so(user):
    assert "already inside" in user.run("dsh-egress run -- true").stderr
    assert user.ok("dsh-egress check https://good.test/").startswith("allow")


def test_tools_own_roots_are_kept(user):
    extra = trustme.CA().cert_pem.bytes().decode()
    assert extra in user.ok("cat $NODE_EXTRA_CA_CERTS", env={"NODE_EXTRA_CA_CERTS": str(user.write("dev.pem", extra))})


def test_root_can_unpack_another_users_archive(root):
    assert root.ok("echo x > f; tar cf a.tar --owner=1000 f; rm f; tar xf a.tar && cat f") == "x\n"
