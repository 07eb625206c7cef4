"""`run`: a private proxy, and a command behind it."""

import contextlib
import os
import random
import socket
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from dsh_egress.config.settings import BUNDLE_FILE, KEY_FILE, Settings, is_inside_run
from dsh_egress.engine.startup import Startup, load_startup
from dsh_egress.imports import as_given
from dsh_egress.messages import UserError, say
from dsh_egress.processes import fork
from dsh_egress.sandbox import environment, npm_roots, preflight, trust
from dsh_egress.sandbox.command import Command, exit_status
from dsh_egress.sandbox.fresh_ca import FreshCa
from dsh_egress.sandbox.private_proxy import PrivateProxy
from dsh_egress.sandbox.recognise import with_web_port

UNCONFINED = (
    "--no-confine: only programs that honour proxy variables are controlled. DSH's telemetry exporter and "
    "code that the model writes do not. The command can also reach local services, change the policy and "
    "the audit log, and read keys from your other processes."
)


def run(settings: Settings, argv: list[str], ca: FreshCa) -> int:
    if is_inside_run():
        raise UserError("this is already inside `dsh-egress run`: run the command by itself")
    startup = load_startup(settings, personal=True)
    preflight.check_settings(startup.sources.policy, settings)
    preflight.warn_of_model_access(startup)
    launch = _Launch(startup, argv, ca)
    with launch.cleanup:
        if settings.no_confine:
            say(UNCONFINED)
            status = launch.on_this_network(seatbelt=False)
        elif sys.platform == "linux":
            status = launch.in_namespaces()
        elif sys.platform == "darwin":
            status = launch.on_this_network(seatbelt=True)
        else:
            raise UserError(f"a command cannot be confined on {sys.platform}. Use deploy/, or --no-confine.")
    for place in startup.sources.places:
        if place.moved():
            say(f"the directory of {place.path} was moved or replaced while the command ran: check that policy")
    return 2 if status is None else exit_status(status)


class _Launch:
    def __init__(self, startup: Startup, argv: list[str], ca: FreshCa) -> None:
        self._startup, self._argv, self._settings, self._policy = (
            startup,
            argv,
            startup.settings,
            startup.sources.policy,
        )
        self._ca = ca.with_key
        self._files = trust.trust_files(startup.roots + environment.inherited_roots(os.environ), ca.certificate)
        self.cleanup = contextlib.ExitStack()
        self._npm_roots = npm_roots.NpmRoots(self._settings.state_dir, self._files[BUNDLE_FILE])
        self.cleanup.callback(self._npm_roots.close)
        self._npm_roots.follow(self._policy)

    def in_namespaces(self) -> int | None:
        from dsh_egress.sandbox.linux import filesystem, kernel, listeners
        from dsh_egress.sandbox.linux import namespaces as sandbox

        self._argv, web_port = with_web_port(self._argv)
        ports = [*self._settings.publish, *filter(None, [web_port])]
        published = listeners.publish(ports)
        taken = {*ports, *listeners.granted_loopback_ports(self._policy)}
        port = random.choice([port for port in range(61000, 62000) if port not in taken])  # above the ephemeral range
        view = sandbox.view_for(*self._protect(), self._settings.share_socket, self._files)
        variables = self._variables(port, filesystem.OWN, environment.LOOPBACK_ONLY)
        # pnpm opens a connection for each request to a proxy, but keeps direct ones, which lead to us too.
        variables |= dict.fromkeys(environment.NPM_PROXY, "false")
        if os.geteuid() == 0:  # tar expects root to be able to give files away
            variables["TAR_OPTIONS"] = f"--no-same-owner {os.environ.get('TAR_OPTIONS', '')}"
        command = self._command(variables)
        keeper = sandbox.NamespaceProcess(view, command, [command.channel, *published])
        self.cleanup.callback(os.waitpid, keeper.pid, 0)
        self.cleanup.callback(command.channel.close)
        self.cleanup.callback(keeper.close)
        command.close()
        kernel.hide_memory()
        try:
            opened = listeners.Listeners(keeper, self._startup.setup, published)
            listener = opened.listen(False, socket.AF_INET, "127.0.0.1", port)
            opened.open_for(self._policy)
        except ConnectionError:
            return None  # the keeper has said why
        proxy = PrivateProxy(self._startup, self._ca, listener, opened, command.channel.close, self._npm_roots)
        opened.close()
        return self._see_through(command, proxy, listener, "the command has no network from now on")

    def on_this_network(self, seatbelt: bool) -> int | None:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        port = listener.getsockname()[1]
        scratch = tempfile.TemporaryDirectory(prefix="run-", dir=self._settings.state_dir.absolute())
        trust_dir = Path(self.cleanup.enter_context(scratch))
        for name, data in self._files.items():
            (trust_dir / name).write_bytes(data)
        variables = self._variables(port, trust_dir, no_proxy="")
        java = environment.java_options("127.0.0.1", port, trust_dir)
        variables["JAVA_TOOL_OPTIONS"] = f"{os.environ.get('JAVA_TOOL_OPTIONS', '')} {java}".strip()
        wrapper = []
        if seatbelt:
            from dsh_egress.sandbox import seatbelt as profile

            wrapper = profile.wrapper(port, *self._protect(), self._settings.share_socket)
            profile.prove(wrapper, port)
        else:
            for place in self._startup.sources.places:
                place.follow_only_within(preflight.beyond_the_user())
        if sys.platform == "linux":
            from dsh_egress.sandbox.linux.kernel import hide_memory

            hide_memory()
        command = self._command(variables, wrapper)
        self.cleanup.callback(os.waitpid, fork(command.start), 0)
        self.cleanup.callback(command.channel.close)
        command.close()
        proxy = PrivateProxy(self._startup, self._ca, listener, None, command.channel.close, self._npm_roots)
        return self._see_through(command, proxy, listener, "requests through it fail from now on")

    def _protect(self) -> tuple[list[Path], list[Path]]:
        """What the command may not change, and what it may not read."""
        directories = preflight.protected_directories(self._settings)
        for place in self._startup.sources.places:
            place.follow_only_within(directories)
        files = [path for path in preflight.protected_files(self._startup) if path.resolve().parent not in directories]
        key = self._settings.state_dir.absolute() / KEY_FILE
        return [*directories, *files, *preflight.protect_own_code()], [key] * key.exists()

    def _variables(self, port: int, trust_dir: Path, no_proxy: str) -> dict[str, str]:
        collector = self._startup.setup.collector
        variables = environment.pointing_at(f"127.0.0.1:{port}", trust_dir, no_proxy, self._policy, collector)
        return variables | {npm_roots.VARIABLE: self._npm_roots.path}

    def _command(self, variables: Mapping[str, str], wrapper: list[str] | None = None) -> Command:
        environ = environment.for_command(as_given(os.environ), variables, self._startup)
        return Command(self._argv, environ, preflight.version_lists(self._policy), wrapper or ())

    def _see_through(self, command: Command, proxy: PrivateProxy, listener: socket.socket, loss: str) -> int | None:
        listener.close()
        self.cleanup.callback(proxy.stop)

        def on_child() -> None:
            if proxy.died():
                say(f"the proxy has died, so {loss}. Start it again.")

        with contextlib.suppress(ConnectionError):
            command.release()
        return command.wait(on_child)
