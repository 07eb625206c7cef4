"""`run`: a private proxy, and a command behind it."""

import base64
import contextlib
import json
import os
import random
import signal
import socket
import sys
import tempfile
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from dsh_egress.config.settings import RUN_FLAGS, Settings, is_inside_run
from dsh_egress.config.startup import Startup, load_startup
from dsh_egress.imports import as_given
from dsh_egress.messages import UserError, say
from dsh_egress.model.dsh import AGENT_APIS, KEY_VARIABLE, MODEL_API
from dsh_egress.model.url import Url
from dsh_egress.net.roots import BUNDLE_FILE
from dsh_egress.processes import fork
from dsh_egress.sandbox import control_socket, environment, npm_roots, preflight, trust
from dsh_egress.sandbox.command import Command, exit_status
from dsh_egress.sandbox.fresh_ca import FreshCa
from dsh_egress.sandbox.private_proxy import REFUSED, PrivateProxy, Services
from dsh_egress.sandbox.recognise import dsh_prefix, with_web_port
from dsh_egress.sandbox.run_directory import RunDirectory
from dsh_egress.sandbox.ssh_socket import SshSocket
from dsh_egress.secrets.project import DotenvKeeper

_APT_CONFIG = "apt.conf"
UNCONFINED = (
    "--no-confine: only programs that honour proxy variables are controlled. DSH's telemetry exporter and "
    "code that the model writes do not. The command can also read your credential files, reach local services, "
    "change the policy and the audit log, and read keys from your other processes."
)


def run(settings: Settings, argv: list[str], ca: FreshCa) -> int:
    if is_inside_run():
        raise UserError("this is already inside `dsh-egress run`: run the command by itself")
    own_store = [name for name in AGENT_APIS if name == os.path.basename(argv[0])]
    startup = load_startup(settings, personal=True, agents=own_store)
    preflight.check_settings(startup.sources.policy, settings)
    preflight.settle_accepted(startup)
    preflight.try_addons(startup)
    preflight.warn_of_model_access(startup)
    preflight.warn_of_secrets(startup)
    policies = preflight.policy_files(startup)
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
    for path, data in preflight.policy_files(startup).items():
        if startup.accepted and policies.get(path, data) != data:
            startup.accepted.note("changed", path)
    if status == 0 and settings.fail_on_refusal and not launch.proxy.refused_nothing:
        say(f"the command succeeded, but --fail-on-refusal makes this exit {REFUSED}")
        return REFUSED
    return 2 if status is None else exit_status(status)


class _Launch:
    proxy: PrivateProxy

    def __init__(self, startup: Startup, argv: list[str], ca: FreshCa) -> None:
        self._startup, self._argv = startup, argv
        self._name = " ".join([os.path.basename(argv[0]), *filter(str.isalpha, argv[1:2])])  # the rest may be private
        self._settings, self._policy = startup.settings, startup.sources.policy
        self.cleanup = contextlib.ExitStack()
        self._dotenv = DotenvKeeper(startup.secrets.hidden)
        self._dotenv.check(startup.secrets.dotenv_files)
        self.cleanup.callback(self._dotenv.check, [])  # in case the proxy has died
        self._ca, self._certificate = ca.with_key, ca.certificate
        self._files = trust.trust_files(startup.roots + environment.inherited_roots(os.environ), ca.certificate)
        self._files[environment.BASH_STARTUP] = environment.bash_startup(os.environ, startup)
        flags = {
            "policy": [name for name in startup.sources.policy_flags if "://" not in name],
            "allow": self._settings.allow,
        }
        self._files[RUN_FLAGS] = json.dumps(flags).encode()  # for `check`
        self._files[_APT_CONFIG] = b'APT::Sandbox::User "root";\n'  # there is no other user inside for it to become
        self._npm_roots = npm_roots.NpmRoots(self._settings.state_dir, self._files[BUNDLE_FILE])
        self.cleanup.callback(self._npm_roots.close)
        self._npm_roots.follow(self._policy)

    def in_namespaces(self) -> int | None:
        from dsh_egress.sandbox.linux import filesystem, firefox, kernel, listeners, namespaces, nss

        self._argv, web_port = with_web_port(self._argv)
        ports = dict(self._settings.publish) | ({web_port: web_port} if web_port else {})
        published = listeners.publish(list(ports))
        free = set(range(61000, 62000)) - set(ports.values())  # above the ephemeral range
        port = random.choice(list(free - listeners.granted_loopback_ports(self._policy) or free))
        own_directories, read_only = self._protect()
        run_directory = RunDirectory(self._settings.state_dir)
        self.cleanup.callback(run_directory.remove)
        if nss.is_installed():
            self._trust_in_browsers(run_directory)
        self._files[firefox.CERTIFICATE] = self._certificate
        self._files[firefox.POLICY] = firefox.policy(filesystem.OWN / firefox.CERTIFICATE)
        ssh = SshSocket.if_needed(self._startup, run_directory)
        shared, own_sockets = self._settings.share_socket, {ssh.path.name: ssh.path} if ssh else {}
        view = namespaces.view_for(read_only, [run_directory.path.parent], shared, self._files, own_sockets)
        variables = self._variables(port, filesystem.OWN, environment.local_names())
        if ssh:
            variables["SSH_AUTH_SOCK"] = str(filesystem.OWN / ssh.path.name)
        variables["npm_config_noproxy"] += environment.DIRECT_FOR_PNPM
        for name in ("NO_PROXY", "no_proxy"):
            variables[name] += environment.IPV6_LOOPBACK_FOR_NODE
        variables["JAVA_TOOL_OPTIONS"] = environment.java_options(os.environ, filesystem.OWN)
        variables[firefox.PLAYWRIGHT_VARIABLE] = str(filesystem.OWN / firefox.POLICY)
        if os.geteuid() == 0:  # tar expects root to be able to give files away
            variables["TAR_OPTIONS"] = f"--no-same-owner {os.environ.get('TAR_OPTIONS', '')}"
            variables.setdefault("APT_CONFIG", os.environ.get("APT_CONFIG", str(filesystem.OWN / _APT_CONFIG)))
        command = self._command(variables, hidden=environment.unreachable(os.environ, shared))
        confinement = namespaces.Confinement(
            view, self._startup.inventory, own_directories, self._settings.state_dir.absolute(), run_directory, shared
        )
        owner = namespaces.NamespaceProcess(confinement, command, [command.channel, *published])
        self.cleanup.callback(_wait_for_namespaces, owner.pid)
        self.cleanup.callback(command.channel.close)
        self.cleanup.callback(owner.close)
        command.close()
        kernel.hide_memory()
        try:
            opened = listeners.Listeners(owner, self._startup.setup, published, ports, web_port)
            listener = opened.listen(False, socket.AF_INET, "127.0.0.1", port)
            opened.open_for(self._policy)
        except ConnectionError:
            return None  # that process has said why
        control = control_socket.listen_in(run_directory.path)
        services = Services(
            listener, opened, ssh, self._npm_roots, self._dotenv, control, self._name, self._model_apis()
        )
        proxy = PrivateProxy(self._startup, self._ca, services, command.channel.close)
        opened.close()
        return self._see_through(command, proxy, services, "the command has no network from now on")

    def on_this_network(self, seatbelt: bool) -> int | None:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        port = listener.getsockname()[1]
        scratch = tempfile.TemporaryDirectory(prefix="run-", dir=self._settings.state_dir.absolute())
        trust_dir = Path(self.cleanup.enter_context(scratch))
        for name, data in self._files.items():
            (trust_dir / name).write_bytes(data)
        variables = self._variables(port, trust_dir, no_proxy="")
        variables["JAVA_TOOL_OPTIONS"] = environment.java_options(os.environ, trust_dir, port)
        wrapper, ssh, copies, control = [], None, None, None
        if seatbelt:
            from dsh_egress.sandbox import seatbelt as profile
            from dsh_egress.sandbox.seatbelt_copies import Copies

            _, read_only = self._protect()
            run_directory = RunDirectory(self._settings.state_dir)
            self.cleanup.callback(run_directory.remove)
            copies = Copies(self._startup.inventory, run_directory)
            ssh = SshSocket.if_needed(self._startup, run_directory)
            variables |= copies.variables() | ({"SSH_AUTH_SOCK": str(ssh.path)} if ssh else {})
            shared = [*self._settings.share_socket, *([ssh.path] if ssh else [])]
            wrapper = profile.wrapper(port, read_only, copies.denied(), shared, copies.writable())
            profile.prove(wrapper, port)
            control = control_socket.listen_in(run_directory.path)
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
        refresh = copies.refresh if copies else None
        services = Services(
            listener, None, ssh, self._npm_roots, self._dotenv, control, self._name, self._model_apis(), refresh
        )
        proxy = PrivateProxy(self._startup, self._ca, services, command.channel.close)
        return self._see_through(command, proxy, services, "requests through it fail from now on")

    def _model_apis(self) -> list[Url]:
        """Those for which the agent that is being started has a key."""
        setup = self._startup.setup
        if not (dsh_prefix(self._argv) or setup.agents) or {"--help", "-h", "--version"} & set(self._argv):
            return []
        keys = {secret.name for secret in self._startup.vault.logins}
        apis = {**({} if setup.agents else {setup.base_url or MODEL_API: KEY_VARIABLE}), **setup.providers}
        return [url.origin for url, key in apis.items() if url.tls and key in keys]

    def _trust_in_browsers(self, run_directory: RunDirectory) -> None:
        """The database is written while the command starts."""
        from dsh_egress.sandbox.linux import nss

        def write() -> None:
            with contextlib.suppress(OSError):  # the run has ended, or a browser was quicker
                nss.write_database(run_directory.path, base64.b64decode(self._ca.split(b"-----")[-3]))

        with contextlib.suppress(OSError):
            nss.users_directory().mkdir(0o700, exist_ok=True)  # only what exists can be mounted over
            (run_directory.path / nss.DIRECTORY).mkdir(0o700)
            self.cleanup.callback(_end, fork(write))

    def _protect(self) -> tuple[list[Path], list[Path]]:
        """Our own directories, and all that the command may not change."""
        directories = preflight.protected_directories(self._settings)
        for place in self._startup.sources.places:
            place.follow_only_within(directories)
        files = [path for path in preflight.protected_files(self._startup) if path.resolve().parent not in directories]
        return directories, [*directories, *files, *preflight.protect_own_code()]

    def _variables(self, port: int, trust_dir: Path, no_proxy: str) -> dict[str, str]:
        collector = self._startup.setup.collector
        variables = environment.pointing_at(f"127.0.0.1:{port}", trust_dir, no_proxy, self._policy, collector)
        if self._files[environment.BASH_STARTUP]:
            variables["BASH_ENV"] = str(trust_dir / environment.BASH_STARTUP)
        return variables | {npm_roots.VARIABLE: self._npm_roots.path}

    def _command(
        self, variables: Mapping[str, str], wrapper: Sequence[str] = (), hidden: Container[str] = ()
    ) -> Command:
        inherited = {name: value for name, value in as_given(os.environ).items() if name not in hidden}
        environ = environment.for_command(inherited, variables, self._startup)
        return Command(self._argv, environ, preflight.version_lists(self._policy), wrapper)

    def _see_through(self, command: Command, proxy: PrivateProxy, services: Services, loss: str) -> int | None:
        self.proxy = proxy
        services.listener.close()
        if services.control:
            services.control.close()
            if os.isatty(2) and not self._settings.quiet:
                say("to watch this run and answer its questions, run in another terminal: dsh-egress console")
        if services.ssh:
            services.ssh.listener.close()
        self.cleanup.callback(proxy.stop)

        def on_child() -> None:
            if proxy.died():
                say(f"the proxy has died, so {loss}. Start it again.")

        with contextlib.suppress(ConnectionError):
            command.release()
        return command.wait(on_child)


def _end(pid: int) -> None:
    with contextlib.suppress(OSError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _wait_for_namespaces(pid: int) -> None:
    _, status = os.waitpid(pid, 0)
    if os.WIFSIGNALED(status):
        say("the process that confined the command was killed, so the command was ended too. Start it again.")
