"""What a new user types, and the ports that they have not thought of."""

import re
import subprocess

import pytest

from tests.e2e.lab.client import eventually


def test_commands_do_what_was_meant_or_say_how(user, network):
    assert user.cli("check", "good.test", "good.test:443/a").returncode == 0
    assert user.cli("allow", "a.test", "b.test").returncode == 0
    assert "--private" in user.cli("allow", "localhost:32768-60999").stderr
    assert "ports: [32768-60999]" in user.cli("allow", "localhost:32768-60999", "--private").stdout
    verdicts = [user.cli("check", f"http://localhost:{port}/").returncode for port in (32767, 32768, 60999, 61000)]
    assert verdicts == [1, 0, 0, 1]
    user.cli("allow", "good.test:2022", "--no-inspect")
    with network.listen(2022):
        assert "good.test:2022 is reachable" in user.cli("doctor", "good.test:2022").stdout
    user.policy("deny: ['*']")
    assert "`unlisted: deny`" in user.cli("check", "good.test").stderr


@pytest.mark.parametrize("host", ["db.test", "localhost"])
@pytest.mark.parametrize("client", ["redis-cli -h {} -p 6399 ping", "psql -h {} -p 6399 -c ''"], ids=["redis", "psql"])
def test_closed_port_leaves_a_record_and_one_command_that_works(user, root, network, needs, host, client):
    needs("redis-server", "psql")
    where = network.enter_world if host == "db.test" else []
    server = root.spawn(*where, "redis-server", "--port", 6399, "--protected-mode", "no", stdout=subprocess.PIPE)
    assert any(b"Ready" in line for line in server.stdout)
    refused = user.run(client.format(host))
    remedy = re.search(r"To allow it: dsh-egress (.*)", refused.stderr)[1]
    assert ({r["port"] for r in user.records()}, "--no-inspect" in remedy) == ({6399}, True)
    assert user.cli(*remedy.split()).returncode == 0
    assert user.ok(f"redis-cli -h {host} -p 6399 ping") == "PONG\n"


def test_commands_own_server_comes_before_the_hosts_on_a_granted_port(user, root, needs):
    needs("redis-server")
    user.cli("allow", "localhost:6398", "--private", "--no-inspect")
    own = "redis-server --port 6398 --daemonize yes >/dev/null; until redis-cli -p 6398 set who own 2>&1 | grep -q OK; do :; done"
    assert user.ok(f"redis-cli -p 6398 ping 2>&1 | grep -c refused; {own}; redis-cli -p 6398 get who") == "1\nown\n"
    assert user.records() == []
    root.spawn("redis-server", "--port", 6398, stdout=subprocess.DEVNULL)
    eventually(lambda: "OK" in root.call("redis-cli", "-p", 6398, "set", "who", "host").stdout)
    assert user.ok("redis-cli -h ::1 -p 6398 get who; redis-cli -p 6398 get who") == "host\nhost\n"


def test_port_that_only_the_host_uses_still_looks_free(user, local_origin):
    probe = f"import socket; print(socket.socket().connect_ex(('127.0.0.1', {local_origin.port})))"
    assert (user.ok(f'python -c "{probe}"'), local_origin.connections) == ("111\n", [])


def test_demo_needs_nothing_and_shows_what_arrived(anyone, origin, dns, organisation):
    organisation("unlisted: deny")
    result = anyone.cli("demo", env={"COLUMNS": "200", "PATH": "/nowhere"})
    rows = {cells[0]: cells[1:] for line in result.stdout.splitlines() if (cells := re.split(r"  +", line.strip()))}
    assert rows["Asks the model"][1] == "your prompt, your API key", result.stdout + result.stderr
    assert rows["Sends telemetry"] == ["your prompt, your DSH user id", "nothing (telemetry)"]
    assert rows["Uploads ~/.ssh, past the proxy"] == ["your SSH key", "nothing (needs_consent)"]
    assert rows["Reads the docs"] == ["the request", "the request"]
    assert (origin.connections, dns.queries, anyone.state.exists()) == ([], [], False)


def test_bash_completes_commands_and_flags(user):
    script = 'eval "$(dsh-egress completion bash)"; COMP_WORDS=(dsh-egress "$@"); COMP_CWORD=$#; _shtab_dsh_egress; echo "${COMPREPLY[@]}"'
    completed = [user.call("bash", "-c", script, "-", *words).stdout for words in (["doc"], ["run", "--show"])]
    assert completed == ["doctor\n", "--show-secret\n"]
