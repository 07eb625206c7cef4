"""What `run` settles, or warns of, before it starts anything."""

import contextlib
import hashlib
import importlib.util
import os
import sys
import sysconfig
import time
from pathlib import Path

from dsh_egress.config.dsh_setup import subject_of
from dsh_egress.config.lists import list_files
from dsh_egress.config.settings import Settings, user_policy_path
from dsh_egress.config.snapshot import Snapshot, describe_machine
from dsh_egress.config.sources import ORGANISATION_POLICY
from dsh_egress.config.startup import Startup
from dsh_egress.messages import UserError, say
from dsh_egress.model import dsh
from dsh_egress.model.addresses import known_addresses
from dsh_egress.model.verdict import FAILURES
from dsh_egress.policy.layers import Policy, Role
from dsh_egress.policy.schema import WEB_PORTS
from dsh_egress.processes import fork
from dsh_egress.sandbox import environment
from dsh_egress.secrets.inventory import Treatment


def check_settings(policy: Policy, settings: Settings) -> None:
    if settings.ask and settings.no_confine:
        raise UserError("--ask cannot go with --no-confine, under which the command could answer its own questions")
    for layer in policy.layers:
        if layer.file.document.launch.require_confinement and settings.no_confine:
            raise UserError(f"{layer.file.where('launch', 'require_confinement')} forbids --no-confine")


def version_lists(policy: Policy) -> dict[str, tuple[str, ...]]:
    lists = {x.file.where("launch", "dsh_versions"): x.file.document.launch.dsh_versions for x in policy.layers}
    return {where: versions for where, versions in lists.items() if versions is not None}


def warn_of_model_access(startup: Startup) -> None:
    setup, policy = startup.setup, startup.sources.policy
    unusual = [
        url for url in (*setup.providers, *setup.mcp_servers) if url.port not in WEB_PORTS or known_addresses(url.host)
    ]
    named = {url: f"{url.origin_text}, in DSH's configuration," for url in unusual}
    if named := named | ({setup.base_url: "DEEPSEEK_BASE_URL"} if setup.base_url else {}):
        from dsh_egress.guard.explain import LazyResolver, Sample, explain_urls

        snapshot = Snapshot(policy, describe_machine(policy, startup.settings, setup, time.time()))
        found = explain_urls(
            snapshot, list(named), Sample("CONNECT"), LazyResolver(startup.sources.network), startup.parent
        )
        for name, verdict in zip(named.values(), (explanation.verdict for explanation in found), strict=True):
            if not verdict.allowed and verdict.reason not in FAILURES:
                advice = f"To allow it, run: {verdict.remedy}" if verdict.remedy else f"The rule is {verdict.rule}."
                say(f"{name} will be refused. {verdict.why} {advice}")
    if setup.names_a_proxy and not startup.parent:
        say(f"the proxy in {setup.home / '.env'} is not used, since the agent can write there. Give --parent-proxy URL")
    keys = [secret for secret in startup.vault.current if secret.name == dsh.KEY_VARIABLE and secret.placeholder]
    for url in setup.endpoints_of(dsh.KEY_VARIABLE) if keys else []:
        if not url.tls and not known_addresses(url.host):
            say(f"{dsh.KEY_VARIABLE} is never sent in the clear, so {url.origin_text} gets a placeholder; use https")


def try_addons(startup: Startup) -> None:
    """The proxy loads them after the command has started, which would be too late to say that one is broken."""

    def load() -> None:
        from dsh_egress.server.addon_files import OtherAddons

        OtherAddons(startup.addon_files)

    if startup.addon_files and os.waitpid(fork(load), 0)[1]:
        raise UserError("nothing was started")


def settle_accepted(startup: Startup) -> None:
    """Remember what this run takes for granted, and say what it does not."""
    if not (accepted := startup.accepted):
        return
    if changed := [name for name in accepted.changed if Path(name) in policy_files(startup)]:
        raise UserError(f"{changed[0]} changed while a command ran. Check it, and then run: dsh-egress accept")
    accepted.remember(Path.cwd(), startup.sources.project_texts(with_earlier=True))
    usual = f"{dsh.MODEL_API.origin_text} with {dsh.KEY_VARIABLE}"
    if taken := [place for place in accepted.first_seen.get(subject_of(startup.setup.home), []) if place != usual]:
        say(f"DSH's configuration names these, so the agent may send to them: {', '.join(taken)}")
    for notice in accepted.notices():
        say(notice)


def warn_of_secrets(startup: Startup) -> None:
    hidden = environment.hidden_variables(os.environ, startup)
    for store in dict.fromkeys(hidden.values()):
        names = ", ".join(name for name in hidden if hidden[name] == store)
        say(f"the command does not get {names}. To pass that on, run with --show-secret {store}")
    tunnels = startup.sources.policy.tunnels_beyond_ssh
    for file in startup.secrets.files.values() if tunnels else ():
        services = [service for secret in file.found.secrets if secret.placeholder for service in secret.services]
        hosts = [host for service in services for host in service.hosts.samples()]
        if file.treatment is Treatment.SWAPPED and any(rule.host.matches(host) for rule in tunnels for host in hosts):
            say(
                f"a login in {file.found.source} is for a host with `inspect: false`, where no placeholder can be "
                f"filled in. Remove that from the rule, or run with --show-secret {file.found.store}"
            )


def policy_files(startup: Startup) -> dict[Path, bytes]:
    """The digests of the policies, lists, keys and addons that lie outside our own directories."""
    own = (ORGANISATION_POLICY.parent, user_policy_path().parent.resolve())
    paths = [path for path in _deciding_files(startup) if os.path.isfile(path) and path.resolve().parent not in own]
    return {path: _digest(path) for path in paths}


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _deciding_files(startup: Startup) -> list[Path]:
    """A project's policy is left out: it only tightens, it is read once, and git must be able to write it."""
    sources = startup.sources
    paths = [place.path for place in sources.places if place.path and place.role is not Role.PROJECT]
    paths += [path for layer in sources.policy.layers for path in list_files(layer.file).values()]
    paths += [root for root in sources.network.more_roots if isinstance(root, Path)]
    return [path.absolute() for path in (*paths, *startup.settings.policy_key, *startup.addon_files)]


def protected_directories(settings: Settings) -> list[Path]:
    """Created if absent, since only what exists can be made read-only."""
    if Path.cwd().is_relative_to(settings.state_dir.resolve()):
        raise UserError("the state directory is read-only to the command, so it cannot hold the working directory")
    directories = []
    for directory in (ORGANISATION_POLICY.parent, user_policy_path().parent, settings.state_dir.absolute()):
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True)
            directory.chmod(0o755)  # whatever the umask: every user must see that there is no policy in it
        nearest = next(filter(os.path.exists, (directory, *directory.parents)))
        # An owner could make a directory writable, and then create what we could not.
        directories.append(nearest if nearest.stat().st_uid == os.geteuid() else directory)
    return directories


def beyond_the_user() -> list[Path]:
    """Without confinement, the one directory whose policy the command cannot write."""
    return [] if os.geteuid() == 0 else [ORGANISATION_POLICY.parent]


def protected_files(startup: Startup) -> list[Path]:
    named = [*_deciding_files(startup), startup.settings.audit_path]
    return [path.absolute() for path in named if os.path.isfile(path) and not path.is_relative_to("/dev")]


def shared_site_packages() -> list[Path]:
    """pyenv and conda keep the user's packages inside the standard library's directory. Ours may be elsewhere."""
    directory = Path(sysconfig.get_path("stdlib"), "site-packages")
    return [directory] if directory.is_dir() and str(directory) not in sys.path else []


def protect_own_code() -> list[Path]:
    """The proxy imports after the command has started, so it may import only from where the command cannot write."""
    package = Path(__file__).parent.parent
    mitmproxy = importlib.util.find_spec("mitmproxy")
    libraries = {
        Path(module.__file__ or "").parent.parent for module in map(sys.modules.get, ("yaml", "pydantic")) if module
    }
    libraries |= {
        Path(sysconfig.get_path("stdlib")),
        Path(mitmproxy.origin or "").parent.parent if mitmproxy else package,
    }
    libraries.add(Path(sysconfig.get_config_var("DESTSHARED") or package))
    sys.path[:] = [
        entry for entry in sys.path if os.path.isdir(entry) and any(map(Path(entry).is_relative_to, libraries))
    ]
    return [path for path in sorted({package, *libraries}) if path.exists()]
