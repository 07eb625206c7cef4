"""`allow` and `deny`."""

import errno
from argparse import Namespace

from dsh_egress.config.edit import add_rule, allow_rule, parse_rule, rule_for
from dsh_egress.config.settings import Settings, user_policy_path
from dsh_egress.config.snapshot import Snapshot
from dsh_egress.config.sources import Sources
from dsh_egress.guard.judge import judge
from dsh_egress.messages import UserError, printable, say
from dsh_egress.model.request import Machine, Request
from dsh_egress.policy.schema import WEB_PORTS


def allow(arguments: Namespace, settings: Settings) -> int:
    sources = Sources(settings, tell=lambda _: None)
    text = allow_rule(sources.policy, arguments.host, arguments.private, arguments.no_inspect, arguments.secret)
    _add("allow", text)
    rule = parse_rule("allow", text)
    request = Request(rule.host.samples()[0], max(rule.ports or WEB_PORTS))
    verdict = judge(Snapshot(sources.refresh(force=True), Machine()), request)
    if not verdict.allowed:
        advice = f"Run: {verdict.remedy}" if verdict.remedy else f"The rule is {verdict.rule}."
        say(f"it is still refused. {verdict.why} {advice}")
        return 1
    return 0


def deny(arguments: Namespace, _: Settings) -> int:
    _add("deny", rule_for("deny", arguments.host))
    return 0


def _add(key: str, text: str) -> None:
    path = user_policy_path()
    try:
        added = add_rule(path, key, text)
    except OSError as error:
        if error.errno != errno.EROFS:
            raise
        raise UserError(
            f"{path} is read-only here. Inside `run` it always is: the user must run this outside."
        ) from None
    print(printable(f"{'added to' if added else 'already under'} `{key}` in {path}: {text}"))
