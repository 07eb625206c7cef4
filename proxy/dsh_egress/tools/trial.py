"""Tries a policy file by itself, with no network: against its own tests, and against past traffic."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from ipaddress import ip_address

from dsh_egress.config.clients import Clients
from dsh_egress.config.snapshot import Snapshot
from dsh_egress.guard import wording
from dsh_egress.guard.explain import Explanation, Sample, explain_url
from dsh_egress.guard.judge import judge
from dsh_egress.model import dsh
from dsh_egress.model.client import NOBODY, Client
from dsh_egress.model.host import parse_host
from dsh_egress.model.record import Record
from dsh_egress.model.request import Machine, Request
from dsh_egress.model.verdict import RULE_REASONS, Reason
from dsh_egress.net.lookup import Assumed
from dsh_egress.policy.file import PolicyFile
from dsh_egress.policy.layers import Layer, Policy, Role
from dsh_egress.policy.rules import MCP_SERVER
from dsh_egress.policy.schema import Test
from dsh_egress.secrets.vault import Vault
from dsh_egress.tools.suggest import act_of

_MACHINE = Machine(model_apis=dsh.Setup().model_apis)
_DECIDED_BY_POLICY = {None, *RULE_REASONS, Reason.NON_PUBLIC_ADDRESS, Reason.TELEMETRY}
_MOST_CHANGES = 10_000


@dataclass(frozen=True)
class Outcome:
    passed: bool
    text: str
    """Empty when there is nothing to say."""


def run_tests(file: PolicyFile, client: Client | None = None) -> Iterator[Outcome]:
    """Under `mode: report`, what would be refused counts as denied, so that tests last through a roll-out."""
    policy, tests = Policy([Layer(Role.COMMAND_LINE, file)]), file.document.tests

    def snapshot_for(test: Test) -> Snapshot:
        return Snapshot(policy.for_client(test.client or client or NOBODY), _MACHINE)

    async def explain_all() -> list[Explanation]:
        return [
            await explain_url(
                snapshot_for(x), x.url, Sample(x.method, x.headers, x.body.encode()), Assumed(x.resolves_to)
            )
            for x in tests
        ]

    for number, (test, explanation) in enumerate(zip(tests, asyncio.run(explain_all()), strict=True)):
        verdict = explanation.verdict
        subject = f"{file.where('tests', number)}: {test.method} {test.url}"
        as_expected = verdict.allowed if test.expect == "allow" else verdict.reason is not None
        passed = as_expected and test.reason in (None, verdict.reason)
        if verdict.reason in (Reason.MALFORMED, Reason.PROTOCOL_NOT_ALLOWED) and test.reason is None:
            yield Outcome(False, f"{subject}: this tests no rule. {verdict.why}")
        elif not passed:
            expected = f"{test.expect} ({test.reason})" if test.reason else test.expect
            got = f"{verdict.word} ({verdict.reason})" if verdict.reason else verdict.word
            yield Outcome(False, f"{subject}: expected {expected}, got {got}, by {verdict.rule}")
        elif test.expect == "allow" and verdict.reason:
            yield Outcome(True, f"{subject}: allowed only because of `mode: report` ({verdict.reason})")
        else:
            yield Outcome(True, "")


def changes(
    file: PolicyFile, records: Iterable[Record], logins: Clients | None = None, client: Client | None = None
) -> Counter[str]:
    """Past requests that this policy would treat differently. Each is from `client`, or else from its own."""
    policy = Policy([Layer(Role.COMMAND_LINE, file)])
    found: Counter[str] = Counter()
    nothing = Vault()
    for record in records:
        if not record.is_request or record.reason not in _DECIDED_BY_POLICY or not (record.host and record.port):
            continue
        if wording.is_about_this_machine(record.message or ""):  # which the log does not describe
            continue
        try:
            host, addresses = parse_host(record.host), (ip_address(record.address),) if record.address else ()
        except ValueError:
            continue
        method = None if record.method == "CONNECT" else record.method
        is_export, act = record.reason == Reason.TELEMETRY, act_of(record, host)
        request = Request(host, record.port, method, record.path or "/", is_export, addresses, act=act)
        asker = client or (_client_of(record, logins or Clients()) if policy.tells_clients_apart else NOBODY)
        request = replace(request, client=asker, has_foreign_login=record.reason == Reason.FOREIGN_CREDENTIAL)
        # A name that passed with an address in a fake-IP pool had the setting, which is no part of the file.
        # Nor are the model APIs and MCP servers in DSH's configuration.
        machine = Machine(
            fake_ip=record.verdict == "allow",
            model_apis=frozenset([(host.key, record.port)] if record.act == "model" else _MACHINE.model_apis),
            mcp_servers=frozenset([(host.key, record.port, request.path)] if record.rule == MCP_SERVER.rule else []),
        )
        verdict = judge(Snapshot(policy, machine, nothing), request)
        is_inspected_now = method is None and record.verdict == verdict.word == "allow" and not verdict.opaque
        word = "inspect" if is_inspected_now else verdict.word
        if word != record.verdict:
            text = f"{record.verdict} -> {word}  {record.method} {record.destination}{record.path or ''}"
            text += f"  ({verdict.reason or verdict.rule})"
            found[text if text in found or len(found) < _MOST_CHANGES else "others"] += 1
    return found


def _client_of(record: Record, logins: Clients) -> Client:
    name, address = record.user or record.client or "", None
    for text in (record.client, record.machine):
        with contextlib.suppress(ValueError):
            address = ip_address(text or "")
    return Client(name, names=logins.groups_of(name) | {name.casefold()}, address=address)
