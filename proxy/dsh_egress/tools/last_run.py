"""`allow` and `check` see the policy without a run's `--policy`. This tells when that would mislead."""

from collections.abc import Callable

from dsh_egress.audit.reader import latest_run
from dsh_egress.config.settings import Settings
from dsh_egress.model.host import Host


def other_policy_notice(settings: Settings, is_meant: Callable[[Host], bool]) -> str:
    for record in [] if settings.policy else reversed(latest_run(settings.audit_path)):
        host = (record.redirect or "").rpartition(":")[0] or record.host or ""
        if is_meant(Host(host)) and (record.remedy or "").startswith("dsh-egress run "):
            return f"your last run had --policy, and under that {host} is still refused. There, use: {record.remedy}"
    return ""
