"""`allow` and `deny`."""

import contextlib
import errno
from argparse import Namespace
from collections.abc import Iterator

from dsh_egress.config.clients import this_user
from dsh_egress.config.edit import add_rule, allow_rule, remove_rules
from dsh_egress.config.settings import Settings, user_policy_path
from dsh_egress.config.snapshot import Snapshot
from dsh_egress.config.sources import Sources
from dsh_egress.guard.judge import judge
from dsh_egress.messages import UserError, printable, say
from dsh_egress.model.act import READ, SEND
from dsh_egress.model.grant import Grant
from dsh_egress.model.request import Machine, Request
from dsh_egress.policy.layers import Policy
from dsh_egress.policy.rule_text import parse_rule, rule_for
from dsh_egress.policy.schema import WEB_PORTS, AllowRule, Rule
from dsh_egress.tools.last_run import other_policy_notice


def allow(arguments: Namespace, settings: Settings) -> int:
    grant = Grant(
        arguments.private,
        arguments.no_inspect,
        arguments.read,
        tuple(method.upper() for method in arguments.method),
        tuple(arguments.path),
        arguments.model,
        arguments.any_login,
        tuple(arguments.secret),
    )
    if arguments.remove:
        return _remove(arguments.hosts, grant)
    sources = Sources(settings, tell=lambda _: None, client=this_user())
    texts = [allow_rule(sources.policy, host, grant) for host in arguments.hosts]  # an error in one writes none
    for text in texts:
        _add("allow", text)
    policy = sources.refresh(force=True)
    problems = [_why_still_refused(policy, parse_rule("allow", text), grant, settings) for text in texts]
    for problem in filter(None, problems):
        say(problem)
    return 1 if any(problems) else 0


def _why_still_refused(policy: Policy, rule: Rule, grant: Grant, settings: Settings) -> str:
    host, port = rule.host.samples()[0], max(rule.ports or WEB_PORTS)
    method = grant.methods[0] if grant.methods else "GET" if grant.read else "POST" if grant.paths else None
    path = grant.paths[0].replace("*", "x") if grant.paths else "/"
    verdict = judge(Snapshot(policy, Machine()), Request(host, port, method, path, act=READ if grant.read else SEND))
    if verdict.allowed:
        return other_policy_notice(settings, rule.host.matches)
    advice = f"Run: {verdict.remedy}" if verdict.remedy else f"The rule is {verdict.rule}."
    return f"it is still refused. {verdict.why} {advice}"


def _remove(targets: list[str], grant: Grant) -> int:
    """With no other flag, every rule for those hosts goes."""
    path, status = user_policy_path(), 0
    for target, named in [(target, parse_rule("allow", rule_for("allow", target, grant))) for target in targets]:

        def is_unwanted(rule: AllowRule, named: Rule = named) -> bool:
            if grant != Grant():
                return rule == named
            return rule.host == named.host and (named.ports is None or named.ports == rule.ports)

        with _writing():
            removed = remove_rules(path, is_unwanted)
        for text in removed:
            print(printable(f"removed from `allow` in {path}: {text}"))
        if not removed:
            say(f"{path} has no such rule for {target}")
            status = 1
    return status


def deny(arguments: Namespace, _: Settings) -> int:
    _add("deny", rule_for("deny", arguments.host))
    return 0


def _add(key: str, text: str) -> None:
    path = user_policy_path()
    with _writing():
        added = add_rule(path, key, text)
    print(printable(f"{'added to' if added else 'already under'} `{key}` in {path}: {text}"))


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EROFS:
            raise
        why = "is read-only here. Inside `run` it always is: the user must run this outside."
        raise UserError(f"{user_policy_path()} {why}") from None
