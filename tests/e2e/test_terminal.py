"""Under `run`, a command meets its terminal, its pipes and its signals as it would without us."""

import fcntl
import os
import select
import signal
import subprocess
import termios
import time
from pathlib import Path

import pytest

from tests.e2e.lab.machine import children

COUNTS_SIGNALS = """
import signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.02)
time.sleep(0.5)
print("count", len(seen))
"""


def descendants(pid):
    return [found for child in children(pid) for found in (child, *descendants(child))]


class Terminal:
    """An interactive bash on a pseudo-terminal."""

    def __init__(self, account):
        self._master, slave = os.openpty()
        self.seen = ""
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        shell = ["env", "--default-signal", "bash", "--norc", "-i"]  # a background job ignores SIGINT
        account.spawn(*shell, **ends, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
        os.close(slave)

    def type(self, keys, then):
        os.write(self._master, keys.encode())
        while then not in self.seen:
            assert select.select([self._master], [], [], 30)[0], self.seen
            self.seen += os.read(self._master, 4096).decode()
        before, _, self.seen = self.seen.partition(then)
        return before


@pytest.fixture(params=["", "--no-confine"])
def run(request):
    return f"dsh-egress run {request.param} --"


def test_streams_and_exit_status_pass_through(user, run):
    result = user.call(*run.split(), "sh", "-c", "cat; echo err >&2; exit 7", input="in\n")
    assert (result.returncode, result.stdout, result.stderr.splitlines()[-1]) == (7, "in\n", "err")
    assert user.call(*run.split(), "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    assert user.call(*run.split(), "no-such-program").returncode == 127
    assert user.call(*run.split(), "/etc/hosts").returncode == 126


def test_quiet_run_says_nothing_and_flags_after_the_command_are_its_own(user):
    result = user.cli("run", "echo", "--help", "--", "--policy")
    assert (result.stdout, result.stderr) == ("--help -- --policy\n", "")


def test_signal_masks_and_ignored_signals_are_the_callers(user, run):
    show = "grep -E 'Sig(Blk|Ign)' /proc/self/status"
    direct, ours = (user.call("sh", "-c", f"trap '' HUP; {prefix} {show}").stdout for prefix in ("", run))
    assert ours == direct


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_signal_arrives_exactly_once(user, run, number, send):
    process = user.spawn(*run.split(), "python", "-c", COUNTS_SIGNALS, int(number), stdout=subprocess.PIPE, text=True)
    process.stdout.readline()
    send(process.pid, number)
    assert (process.stdout.read(), process.wait()) == ("count 1\n", 0)


def test_ctrl_c_reaches_the_command_once_and_spares_the_proxy(user, run):
    user.write("work/count.py", COUNTS_SIGNALS + "import os; os.system('curl -s https://good.test/')")
    terminal = Terminal(user)
    terminal.type(f"{run} python -u count.py 2\n", "ready")
    assert "count 1" in terminal.type("\x03", "hello")
    terminal.type(f"{run} python -c 'import time; print(6 * 7); any(time.sleep(0.02) for _ in range(9999))'\n", "42")
    terminal.type("\x03", "$ ")
    assert terminal.type("echo status=$?.\n", "0.").endswith("status=13")


def test_ctrl_z_and_fg(user, run):
    terminal = Terminal(user)
    terminal.type(
        f"{run} sh -c 'test -t 0 && echo tty$?; read line; echo got-$line; curl -s https://good.test/'\n", "tty0"
    )
    terminal.type("\x1a", "Stopped")
    terminal.type("fg\n", "good.test/'")
    assert "got-text" in terminal.type("text\n", "hello")


def test_stop_that_was_continued_before_the_minder_heard_of_it_is_not_repeated(user, run):
    argv = [*run.split(), "python", "-c", COUNTS_SIGNALS.replace("time.sleep(0.5)", "print(flush=True); input()")]
    process = user.spawn(*argv, int(signal.SIGTSTP), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    process.stdout.readline()
    [init] = [pid for pid in descendants(process.pid) if b"init.py" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(init, signal.SIGSTOP)
    os.killpg(process.pid, signal.SIGTSTP)
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGCONT)
    time.sleep(0.3)
    assert process.communicate("\n", 30)[0] == "count 1\n"


def test_command_cannot_type_into_the_terminal(user):
    user.write(
        "work/push.py",
        "import fcntl, termios\ntry: fcntl.ioctl(0, termios.TIOCSTI, b' ')\nexcept OSError as e: print('errno', e.errno)\nprint('end')",
    )
    assert "errno 1" in Terminal(user).type("dsh-egress run -- python push.py\n", "end")


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-"])
def test_closed_standard_stream_is_not_taken_by_the_log(user, run, closed):
    result = user.call("sh", "-c", f"{run} curl -so /dev/null -H x-deepseek-harness-a:1 https://good.test/ {closed}")
    assert (result.returncode, [record["host"] for record in user.records()]) == (0, ["good.test"])


def test_ignored_sigchld_and_a_script_with_no_first_line(user, run):
    script = user.write("script", "exit 5", 0o755)
    assert user.call("env", "--ignore-signal=CHLD", *run.split(), script).returncode == 5
