"""The settings that could loosen an organisation's policy. Each needs its name under `permit`."""

import contextlib
import os
import stat
from collections.abc import Callable
from pathlib import Path

from dsh_egress.audit.file import STANDARD_OUTPUT
from dsh_egress.config.network import inherited_proxy, longest_poll, naming
from dsh_egress.config.settings import Settings, flag_of
from dsh_egress.messages import UserError
from dsh_egress.model import limits
from dsh_egress.policy.layers import Policy
from dsh_egress.policy.schema import Permit


def _confines(policy: Policy) -> bool:
    return any(layer.file.document.launch.require_confinement for layer in policy.layers)


def _discards(log: Path) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISCHR(os.stat(1 if log in STANDARD_OUTPUT else log).st_mode)
    return False


def _chooses_own_groups(settings: Settings, policy: Policy) -> bool:
    document = policy.base.file.document
    if not any([*(x.clients for x in policy.base.file.unusual_rules), *(x.clients for x in document.credentials)]):
        return False
    return settings.clients_file is not None and settings.clients_file.stat().st_uid != 0


def _leaves_the_parent(settings: Settings, policy: Policy) -> bool:
    named = naming(policy.base, "parent_proxy")
    usual = (named and named.document.network.parent_proxy) or "none"
    return (settings.parent_proxy or usual).lower() != usual.lower()


LOOSENING: dict[str, tuple[Permit, Callable[[Settings, Policy], object]]] = {
    "addon": ("addons", lambda settings, _: settings.addon),
    "audit_log": ("audit_log", lambda settings, _: settings.audit_log and _discards(settings.audit_log)),
    "audit_max_bytes": ("audit_log", lambda settings, _: settings.audit_max_bytes < limits.AUDIT_FILE_BYTES),
    "clients_file": ("clients_file", _chooses_own_groups),
    "dns": ("dns", lambda settings, _: settings.dns),
    "fake_ip": ("fake_ip", lambda settings, _: settings.fake_ip),
    "parent_proxy": ("parent_proxy", _leaves_the_parent),
    "parent_resolves": ("parent_resolves", lambda settings, _: settings.parent_resolves),
    "policy_poll": ("policy_poll", lambda settings, policy: (settings.policy_poll or 0) > longest_poll(policy.base)),
    "publish": ("publish", lambda settings, policy: settings.publish and _confines(policy)),
    "share_socket": ("share_socket", lambda settings, policy: settings.share_socket and _confines(policy)),
    "show_secret": ("show_secret", lambda settings, _: settings.show_secret),
    "trust": ("trust", lambda settings, _: settings.trust),
}
"""By setting: the name that permits it, and whether its value loosens anything."""


def require_permits(settings: Settings, policy: Policy) -> None:
    for setting, (permit, loosens) in LOOSENING.items():
        if not policy.permits(permit) and loosens(settings, policy):
            raise UserError(
                f"{flag_of(setting)} would loosen the organisation's policy. "
                f"Its owner can add `permit: [{permit}]` to {policy.base.file.name}."
            )


def unused_proxy_notice(policy: Policy) -> str:
    if not inherited_proxy() or policy.permits("parent_proxy") or naming(policy.base, "parent_proxy"):
        return ""
    return (
        "HTTPS_PROXY is not used, since it would loosen the organisation's policy. Its owner can add "
        f"`network: {{parent_proxy: URL}}` or `permit: [parent_proxy]` to {policy.base.file.name}."
    )
