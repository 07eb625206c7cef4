"""`policy validate`, `show`, `test`, `sign` and `suggest`."""

import time
from argparse import Namespace
from pathlib import Path

from dsh_egress.audit.selection import selector
from dsh_egress.cli.options import client_of, reader_of
from dsh_egress.config.accepted import Accepted
from dsh_egress.config.clients import read_clients
from dsh_egress.config.lists import list_files
from dsh_egress.config.policy_source import read_lists
from dsh_egress.config.settings import Settings
from dsh_egress.config.sources import Sources
from dsh_egress.files import write_atomically
from dsh_egress.messages import UserError, printable, say
from dsh_egress.model.client import Client
from dsh_egress.policy.file import PolicyFile, parse_policy, read_bytes, read_policy
from dsh_egress.tools import lint, trial
from dsh_egress.tools.show import show as show_policy
from dsh_egress.tools.suggest import suggest as suggest_policy


def validate(arguments: Namespace, settings: Settings) -> int:
    status = 0
    for name in arguments.files:
        try:
            file = read_lists(read_policy(name), settings)
        except UserError as error:
            say(str(error))
            status = 2
            continue
        for warning in lint.warnings(file):
            print(printable(f"warning: {warning}"))
        print(printable(f"{name}: valid"))
    return status


def show(arguments: Namespace, settings: Settings) -> int:
    sources = Sources(settings, accepted=Accepted(settings.state_dir), client=client_of(arguments, settings))
    print("\n".join(map(printable, show_policy(sources.policy))))
    return 0


def test(arguments: Namespace, settings: Settings) -> int:
    passed, client = True, client_of(arguments, settings)
    if "-" in arguments.logs and len(arguments.files) > 1:
        raise UserError("standard input can be read only once: test one file at a time")
    for name in arguments.files:
        file = read_lists(read_policy(name), settings)
        passed &= _run_tests(file, client)
        if arguments.logs:
            logins = read_clients([], settings.clients_file)
            changes = trial.changes(file, reader_of(arguments, settings).records(), logins, client)
            print(printable(f"{file.name}: the verdict would change for {changes.total()} past request(s)"))
            for text, count in changes.most_common():
                print(printable(f"{count:>7}x {text}"))
    return 0 if passed else 1


def sign(arguments: Namespace, settings: Settings) -> int:
    from dsh_egress.config import signing

    data = read_bytes(Path(arguments.file))
    file = parse_policy(data, arguments.file)
    revision = signing.check_signable(file)
    if file.document.has_expired(time.time()):
        raise UserError(f"{file.where('expires')}: this date has passed, so the policy would refuse all traffic")
    if relative := [name for name in list_files(file) if not Path(name).is_absolute()]:
        raise UserError(
            f"{file.name}: the list {relative[0]} would not be on other machines. Give its URL and `sha256`."
        )
    document = file.document
    beside = [name for sink in document.audit.sinks for name in (sink.token_file, sink.certificate) if name]
    beside += [*document.addons, *(root for root in document.network.roots if "-----BEGIN" not in root)]
    if relative := [name for name in beside if not name.startswith(("/", "~"))]:
        raise UserError(f"{file.name}: no file is beside a signed policy, so give the whole path of {relative[0]}")
    if not _run_tests(read_lists(file, settings)):
        say("not signed, because tests failed")
        return 1
    write_atomically(Path(f"{arguments.file}.sig"), signing.sign(data, Path(arguments.key)), 0o644)
    print(printable(f"signed revision {revision}: {arguments.file}.sig"))
    return 0


def suggest(arguments: Namespace, settings: Settings) -> int:
    reader = reader_of(arguments, settings)
    is_wanted = selector(reader, arguments.run, arguments.since, arguments.host)
    in_force = Sources(settings, tell=lambda _: None).policy
    print(suggest_policy(filter(is_wanted, reader.records()), in_force, arguments.min_users, arguments.fold))
    return 0


def _run_tests(file: PolicyFile, client: Client | None = None) -> bool:
    if file.document.has_expired(time.time()):
        print(printable(f"note: {file.where('expires')}: this date has passed; the tests ignore that"))
    outcomes = list(trial.run_tests(file, client))
    for outcome in outcomes:
        if outcome.text:
            print(printable(f"{'note' if outcome.passed else 'FAIL'}: {outcome.text}"))
    failed = sum(not outcome.passed for outcome in outcomes)
    print(printable(f"{file.name}: {len(outcomes) - failed} of {len(outcomes)} tests passed"))
    return not failed
