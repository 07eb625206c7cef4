"""Commands that each start afresh, 100 ms from their server."""

import shlex
import statistics
import time
from pathlib import Path

from tests.bench.rig import FAR, REGISTRY
from tests.e2e.lab import network as net
from tests.e2e.lab import services
from tests.e2e.lab.client import eventually
from tests.e2e.lab.machine import accepts
from tests.e2e.lab.model import ANSWER, scripted_model
from tests.e2e.lab.origin import Origin
from tests.planted import plant

# Notes when DSH makes its first request, and when the first byte of the answer reaches it.
TIMER = """
const usual = globalThis.fetch, now = () => process.hrtime.bigint();
let isFirst = true;
globalThis.fetch = async (...given) => {
  const [asked, isTimed] = [now(), isFirst];
  isFirst = false;
  const response = await usual(...given);
  if (isTimed) console.error(`timed ${asked} ${now()}`);
  return response;
};
"""


def first_token(rig):
    account, api = rig.account, "far.bench.test:4443"
    plant(account.home)
    rig.dns.zone["far.bench.test"] = [FAR]
    model = Origin(rig.ca, [rig.network.listen(4443)])
    model.routes["/chat/completions"] = scripted_model([])
    env = {
        "DEEPSEEK_API_KEY": "sk-" + "0123abcd" * 4,
        "DEEPSEEK_BASE_URL": f"https://{api}",
        "DSH_TELEMETRY_DISABLED": "1",
        "NODE_EXTRA_CA_CERTS": str(rig.roots),
        "NODE_OPTIONS": f"--require {account.write('timer.cjs', TIMER)}",
    }
    policy = account.write("model.yaml", f"version: 1\nallow: ['{api}']")

    def once(prefix):
        began = time.monotonic_ns()
        result = account.call(*prefix, "dsh", "--profile", "headless", "task", env=env)
        assert ANSWER in result.stdout, result.stderr
        asked, answered = map(int, result.stderr.partition("timed ")[2].split()[:2])
        return (answered - began) / 1e9, (answered - asked) / 1e6

    ways = {"direct": [], "dsh-egress run": ["dsh-egress", "run", f"--policy={policy}", "--"]}
    with rig.delayed(100):
        rounds = [{way: once(prefix) for way, prefix in ways.items()} for _ in range(15)]
    model.close()
    for at, title in enumerate(("From starting DSH to its first token, s", "Its very first request's first byte, ms")):
        yield title, {way: statistics.median(one[way][at] for one in rounds) for way in ways}


def timed(rig, script, prefix, env):
    """Seconds, inside a `run` that is already up, as an agent's commands are. Caches start empty."""
    script = f"""curl -s https://www.bench.test/ >/dev/null; export HOME=$(mktemp -d -p {rig.www}); cd $HOME
        began=$(date +%s%N); {{ {script}; }} >&2; echo $(($(date +%s%N) - began)); rm -rf $HOME"""
    result = rig.account.call(*shlex.split(prefix), "sh", "-ec", script, env=env)
    assert result.returncode == 0, result.stderr
    return int(result.stdout) / 1e9


def separate_commands(rig):
    account, host = rig.account, "registry.bench.test"
    rig.dns.zone[host] = [REGISTRY]
    (rig.www / "small").write_bytes(bytes(1024))
    git = "git -c user.name=me -c user.email=me@example.test"
    account.call("sh", "-ec", f"git init -q repo-refs; cd repo-refs; {git} commit --allow-empty -m first")
    server = Origin(rig.ca, [rig.network.listen(8080)])
    server.routes["/*"] = services.git_http(account.work)
    env = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO"), str(rig.roots))
    commands = {"curl": f"curl -sSf https://{host}/small", "git ls-remote": f"git ls-remote https://{host}/repo-refs"}
    ways = {"direct": "", "dsh-egress run": "dsh-egress run --policy=default --"}
    with rig.delayed(100):
        for name, command in commands.items():
            script = f"for _ in $(seq 30); do {command}; done"
            yield f"30 times {name}, s", {way: timed(rig, script, prefix, env) for way, prefix in ways.items()}
    server.close()


def grpc(rig):
    account, program = rig.account, Path(services.__file__).with_name("grpc_echo.py")
    server = account.spawn(*rig.network.enter_world, "python", "-P", program, "serve", rig.home / "origin.pem")
    eventually(lambda: accepts(50051, net.PUBLIC))
    policy = account.write("rpc.yaml", "version: 1\nsecrets: {files: [~/secrets]}\nallow: [rpc.bench.test:50051]")
    ways = {"direct": [], "dsh-egress run": ["dsh-egress", "run", f"--policy={policy}", "--"]}
    env, figures = {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(rig.roots)}, {}
    for way, prefix in ways.items():
        result = account.call(*prefix, "python", "-P", program, "measure", "rpc.bench.test", env=env)
        assert result.returncode == 0, result.stderr
        figures[way] = list(map(float, result.stdout.split()))
    server.kill()
    for at, what in enumerate(("a call", "a turn of a stream", "a MiB each way")):
        yield f"gRPC on loopback, ms for {what}", {way: figures[way][at] for way in ways}
