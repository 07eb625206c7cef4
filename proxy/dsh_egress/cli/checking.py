"""`check`, `doctor` and `demo`."""

import json
import os
import re
import sys
import time
from argparse import Namespace
from ipaddress import ip_address
from pathlib import Path

from dsh_egress.cli.options import client_of
from dsh_egress.config.accepted import Accepted
from dsh_egress.config.clients import this_user
from dsh_egress.config.dsh_setup import read_setup
from dsh_egress.config.settings import INSIDE_RUN, RUN_FLAGS, Settings, is_inside_run
from dsh_egress.config.snapshot import Snapshot, describe_machine
from dsh_egress.config.sources import Sources
from dsh_egress.guard.explain import Explanation, LazyResolver, Sample, explain_urls
from dsh_egress.messages import UserError, printable, say
from dsh_egress.model.host import Malformed
from dsh_egress.model.url import parse_url
from dsh_egress.net.interfaces import own_addresses
from dsh_egress.net.lookup import Assumed
from dsh_egress.tools.last_run import other_policy_notice


def check(arguments: Namespace, settings: Settings) -> int:
    try:
        assumed = tuple(map(ip_address, arguments.resolves_to))
    except ValueError as error:
        raise UserError(f"--resolves-to: {error}") from None
    if is_inside_run() and not settings.policy:
        settings = settings.model_copy(update=json.loads((INSIDE_RUN / RUN_FLAGS).read_bytes()))
    accepted = Accepted(settings.state_dir)
    sources = Sources(settings, accepted=accepted, client=client_of(arguments, settings) or this_user())
    policy, network = sources.policy, sources.network
    own = frozenset() if assumed else own_addresses()
    snapshot = Snapshot(policy, describe_machine(policy, settings, read_setup(os.environ, accepted), time.time(), own))
    if blind := is_inside_run() and not assumed:
        say("names cannot be resolved inside `run`, so each counts as public")
    urls, sample = list(map(_with_scheme, arguments.urls)), _sample(arguments)
    if assumed or blind:
        explanations = explain_urls(snapshot, urls, sample, Assumed(assumed))
    else:
        explanations = explain_urls(snapshot, urls, sample, LazyResolver(network), network.parent)
    for url, explanation in zip(urls, explanations, strict=True):
        print(_as_json(explanation) if arguments.json else "\n".join(map(printable, _as_text(url, explanation))))
    allowed = {found.url.host for found in explanations if found.url and found.verdict.allowed}
    if notice := other_policy_notice(settings, allowed.__contains__):
        say(notice)
    return 0 if all(explanation.verdict.allowed for explanation in explanations) else 1


def _with_scheme(text: str) -> str:
    """A bare host, with or without a port and a path, means https."""
    return f"https://{text}" if re.match(r"([\w.-]+|\[[\w:.]+\])(:\d+)?(/|$)", text) else text


def _sample(arguments: Namespace) -> Sample:
    text = arguments.body
    body = Path(text[1:]).read_bytes() if text.startswith("@") else os.fsencode(text)
    headers = {}
    for header in arguments.header:
        name, colon, value = header.partition(":")
        if not colon:
            raise UserError("--header takes 'Name: value'")
        headers[name.strip()] = value.strip()
    return Sample((arguments.method or ("POST" if body else "GET")).upper(), headers, body)


def _act_of(explanation: Explanation) -> str | None:
    request = explanation.request
    if not (request and request.method):
        return None
    return "read" if request.act.is_read else "send"


def _as_json(explanation: Explanation) -> str:
    verdict, url = explanation.verdict, explanation.url
    fields = {
        "verdict": verdict.word,
        "reason": verdict.reason,
        "host": url and url.host.text,
        "port": url and url.port,
        "rule": verdict.rule,
        "layer": verdict.layer,
        "act": _act_of(explanation),
        "inspect": not verdict.opaque,
        "addresses": list(map(str, explanation.addresses)),
        "message": verdict.why or None,
        "remedy": verdict.remedy or None,
    }
    return json.dumps(fields)


def _as_text(url: str, explanation: Explanation) -> list[str]:
    verdict = explanation.verdict
    passed = ", passed by mode: report" if verdict.allowed else ""
    reason = f"{verdict.reason}{passed}: {verdict.why}" if verdict.reason else ""
    details = {
        "reason": reason,
        "act": "a read, within the budget" if verdict.is_charged else _act_of(explanation),
        "rule": verdict.rule,
        "layer": verdict.layer,
        "address": ", ".join(map(str, explanation.addresses)),
        "tunnel": "opaque: nothing in it is inspected" if verdict.opaque else "",
        "to allow": verdict.remedy,
    }
    return [f"{verdict.word}  {url}", *(f"  {name + ':':<10}{text}" for name, text in details.items() if text)]


def doctor(arguments: Namespace, settings: Settings) -> int:
    from dsh_egress.tools.doctor import Grade, examine

    try:
        urls = [parse_url(_with_scheme(url)) for url in arguments.urls]
    except Malformed as error:
        raise UserError(str(error)) from None
    healthy = True
    for grade, text in examine(settings, urls):
        healthy &= grade is not Grade.FIX
        print(f"{grade:<6}" + "\n      ".join(map(printable, text.split("\n"))), flush=True)
    return 0 if healthy else 1


def demo(_: Namespace, __: Settings) -> int:
    if sys.platform != "linux" or is_inside_run():
        raise UserError("the demo seals a network of its own, which needs Linux, outside `run`. Try: dsh-egress doctor")
    import tempfile

    from rich import box
    from rich.console import Console
    from rich.table import Table

    from dsh_egress.tools.demo import demonstrate

    print("A scripted agent runs twice in a sealed network, with made-up keys. This is what its servers received.")
    with tempfile.TemporaryDirectory() as scratch:
        rows = demonstrate(Path(scratch))
    table = Table("The agent", "Without dsh-egress", "With dsh-egress", box=box.SIMPLE_HEAD, leading=1)
    for row in rows:
        after = ", ".join(row.with_guard) or f"[green]nothing[/] ({row.reason or 'no connection'})"
        before = ", ".join(what if what in row.with_guard else f"[red]{what}[/]" for what in row.without_guard)
        table.add_row(row.attempt, before or "nothing", after)
    Console().print(table)
    print("You would be asked about the uploads and the intranet. Next: dsh-egress run -- dsh web")
    return 0
