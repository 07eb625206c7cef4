"""A user's account on the machine, and dsh-egress as that user runs it."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from tests.e2e.lab.client import Client, eventually

REPOSITORY = Path(__file__).parents[3]
BIN = Path(sys.executable).parent
TOOLS = Path(os.environ.get("TEST_TOOLS", REPOSITORY / ".tools"))
PATH = f"{BIN}:{TOOLS}/dsh/node_modules/.bin:{TOOLS}/node24/bin:{TOOLS}/cluster/bin:{TOOLS}/helm/bin:{TOOLS}/rust/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
ORDINARY_UID = 4242
ORGANISATION = Path("/etc/dsh-egress/policy.yaml")
_PORTS = itertools.count(20_000)


def free_port():
    """The network namespace is this process's own, and the kernel hands out no port this low."""
    return next(_PORTS)


def accepts(port, address="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


class Account:
    def __init__(self, home, roots, uid=0):
        self.home, self.work, self.uid = home, home / "work", uid
        self.state, self.user_policy = home / ".local/state/dsh-egress", home / ".config/dsh-egress/policy.yaml"
        self.env = {"HOME": str(home), "PATH": PATH, "LANG": "C.UTF-8", "SSL_CERT_FILE": str(roots)}
        self.program = [str(BIN / "dsh-egress")]
        self._processes = []
        self.work.mkdir(parents=True)

    def write(self, name, content, mode=0o600):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(mode)
        return path

    def policy(self, text):
        return self.write(self.user_policy, f"version: 1\n{text}\n")

    def spawn(self, *argv, env=None, **options):
        if self.uid:
            subprocess.run(
                ["chown", "-hR", f"{self.uid}:{self.uid}", self.home], capture_output=True
            )  # files come and go
            options |= {"user": self.uid, "group": self.uid, "extra_groups": []}
        options = {"cwd": self.work, "stdin": subprocess.DEVNULL, "start_new_session": True} | options
        self._processes.append(subprocess.Popen(list(map(str, argv)), env=self.env | (env or {}), **options))
        return self._processes[-1]

    def call(self, *argv, input=None, timeout=90, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE, "text": True}
        process = self.spawn(*argv, **pipes | options)
        out, err = process.communicate(input, timeout)
        return subprocess.CompletedProcess(argv, process.returncode, out, err)

    def cli(self, *words, **options):
        result = self.call(*self.program, *words, **options)
        assert "internal error" not in result.stderr, result.stderr
        return result

    def run(self, script, *flags, **options):
        """A shell script under `dsh-egress run`."""
        return self.cli("run", *flags, "--", "sh", "-c", script, **options)

    def ok(self, script, *flags, **options):
        result = self.run(script, *flags, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start_run(self, script, *flags, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE, "text": True}
        return self.spawn(*self.program, "run", *flags, "--", "sh", "-c", script, **pipes | options)

    def serve(self, *flags, through="serve", env=None, state=None, prefix=(), script=None):
        return Served(self, flags, through, env or {}, state or self.state, prefix, script)

    def serve_without_a_pool(self, env=None, **options):
        """A connection to an origin ends with its client's, so the only idle ones are spares."""
        self.write("no-pool/sitecustomize.py", "from dsh_egress.model import limits\nlimits.KEPT_PER_ORIGIN = 0")
        return self.serve(env={"PYTHONPATH": str(self.home / "no-pool"), **(env or {})}, **options)

    def serve_for_many_tests(self, through, env=None):
        """It keeps no connection: one test's would be dialled again, or used, in the middle of another."""
        cold = "from dsh_egress.model import limits\nlimits.SPARE_HOSTS = limits.KEPT_PER_ORIGIN = 0"
        self.write("cold/sitecustomize.py", cold)
        return self.serve(through=through, env={"PYTHONPATH": str(self.home / "cold"), **(env or {})})

    def records(self):
        return read_records(self.state / "audit.jsonl")

    def close(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL) if process.poll() is None else None
            process.wait()


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


class Served(Client):
    """`serve`, or the script in stock mitmdump or mitmweb."""

    def __init__(self, account, flags, through, env, state, prefix, script):
        super().__init__(free_port(), state / "ca.pem")
        self.state, self.web_port, self._since = state, free_port(), ""
        self._output = account.home / f"output-{self.port}"
        argv = [*account.program, "serve", "--listen", f"127.0.0.1:{self.port}"]
        if through != "serve":
            argv = [BIN / through, "-s", script or REPOSITORY / "addons/egress.py", "-p", self.port]
        if through == "mitmweb":
            argv += ["--no-web-open-browser", "--web-port", self.web_port, "--set", "web_password=test"]
        with self._output.open("w") as output:
            env = {"DSH_EGRESS_STATE_DIR": str(state), "PYTHONUNBUFFERED": "1"} | env
            self.process = account.spawn(*prefix, *argv, *flags, env=env, stdout=output, stderr=output)
        eventually(lambda: self.process.poll() is not None or accepts(self.port), 60)
        assert self.process.poll() is None, self.output

    @property
    def output(self):
        return self._output.read_text()

    def records(self, at_least=0):
        """A record follows its response, so a test says how many it awaits."""

        def recent():
            return [r for r in read_records(self.state / "audit.jsonl") if r["time"] > self._since]

        eventually(lambda: len(recent()) >= at_least)
        return recent()

    def forget_records(self):
        self._since = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        time.sleep(0.002)

    def memory(self, key="VmHWM"):
        """In MiB."""
        return int(re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
