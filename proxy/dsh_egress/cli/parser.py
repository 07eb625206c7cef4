"""Commands and flags. A flag that is also a setting takes its name and help from `Settings`."""

import argparse
from typing import Any, get_origin

from dsh_egress import __version__
from dsh_egress.config.settings import Settings, flag_of, load_settings

_POLICY = ["policy", "policy_key", "state_dir"]
_NETWORK = ["dns", "fake_ip", "parent_proxy", "parent_resolves", "trust"]
_PROXY = [*_POLICY, "allow", "policy_poll", "audit_log", "audit_max_bytes", "addon", "log_level", *_NETWORK]
_SERVE = ["listen", "admin_listen", "allow_client", "clients_file", "ca_cert", "ca_key", "workers", "drain_seconds"]
_LOG = ["audit_log", "state_dir"]
_EXAMPLES = """\
examples:
  dsh-egress demo
  dsh-egress run -- dsh web
  dsh-egress run --policy strict -- dsh --profile headless "fix the tests"
  dsh-egress console
  dsh-egress check https://wiki.corp.example/
  dsh-egress allow wiki.corp.example --private

Each setting is also a variable: --audit-log is DSH_EGRESS_AUDIT_LOG. Separate repeated values with commas.
"""


def parse(argv: list[str]) -> tuple[argparse.Namespace, Settings]:
    arguments = make_parser().parse_args(argv or ["--help"])
    return arguments, load_settings({k: v for k, v in vars(arguments).items() if k in Settings.model_fields})


def completion(arguments: argparse.Namespace, _: Settings) -> int:
    import shtab

    print(shtab.complete(make_parser(), arguments.shell))
    return 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsh-egress",
        description="Controls what DeepSeek Harness can reach, and what it can send.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"dsh-egress {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    _command(commands, "demo", "checking.demo", "see what leaks without the guard and with it; needs no DSH or key", [])
    run = _command(
        commands,
        "run",
        "running.run",
        "run a command behind a private proxy, confined",
        ["ask", "quiet", "fail_on_refusal", "no_confine", "publish", "share_socket", "show_secret", *_PROXY],
    )
    run.add_argument("argv", nargs=argparse.REMAINDER, metavar="-- CMD", help="the command and its arguments")
    run.usage = "%(prog)s [options] -- CMD [ARG ...]"
    _command(commands, "serve", "running.serve", "run a long-lived proxy", [*_SERVE, *_PROXY])
    _command(commands, "env", "running.env", "print the exports that point a shell at `serve`", ["listen", *_POLICY])

    check = _command(
        commands,
        "check",
        "checking.check",
        "explain the verdict on URLs (exit 1 if any is denied)",
        [*_POLICY, "allow", "clients_file", *_NETWORK],
    )
    check.add_argument("urls", nargs="+", metavar="URL")
    check.add_argument("--method", metavar="M", help="the HTTP method (default GET, or POST with a body)")
    check.add_argument("--body", "--data", default="", metavar="TEXT", help="the body, or @FILE")
    check.add_argument("--header", "-H", action="append", default=[], metavar="'NAME: VALUE'", help="a header")
    check.add_argument(
        "--resolves-to", action="append", default=[], metavar="IP", help="assume this address, and open no socket"
    )
    check.add_argument("--json", action="store_true", help="print one JSON line for each URL")
    doctor = _command(
        commands,
        "doctor",
        "checking.doctor",
        "try the set-up on this machine and say what to fix",
        ["show_secret", *_POLICY, *_NETWORK],
    )
    doctor.add_argument("urls", nargs="*", metavar="URL", help="destinations to connect to (default: the model API)")

    allow = _command(commands, "allow", "editing.allow", "add an allow rule to your policy", _POLICY)
    allow.add_argument("hosts", nargs="+", metavar="HOST[:PORT]")
    allow.add_argument("--read", action="store_true", help="only reads, with no budget")
    allow.add_argument(
        "--path", action="append", default=[], metavar="P", help="only this path; * and ** are wildcards"
    )
    allow.add_argument("--method", action="append", default=[], metavar="M", help="only this method")
    allow.add_argument("--model", action="store_true", help="it is a model API")
    allow.add_argument("--any-login", action="store_true", help="let through a login that is not the one we hold")
    allow.add_argument(
        "--remove", action="store_true", help="take this rule out; with no other flag, all of the host's"
    )
    allow.add_argument("--private", action="store_true", help="let it have a private address")
    allow.add_argument("--no-inspect", action="store_true", help="relay it as an opaque tunnel (SSH, a pinned CA)")
    allow.add_argument("--secret", action="append", default=[], metavar="NAME", help="that secret belongs to this host")
    _command(
        commands, "accept", "accepting.accept", "accept changes to files that the command could have made", _POLICY
    )
    _command(commands, "deny", "editing.deny", "add a deny rule to your policy", []).add_argument(
        "host", metavar="HOST"
    )

    _add_asking(commands)

    policy = commands.add_parser("policy", help="validate, show, test, sign or suggest a policy")
    tools = policy.add_subparsers(title="commands", metavar="COMMAND", required=True)
    validate = _command(
        tools, "validate", "policies.validate", "report every error, and rules that can never apply", []
    )
    validate.add_argument("files", nargs="+", metavar="FILE")
    show = _command(
        tools,
        "show",
        "policies.show",
        "print the effective policy, and where each part comes from",
        [*_POLICY, "clients_file"],
    )
    test = _command(
        tools, "test", "policies.test", "run a file's tests with no network (exit 1 on a failure)", ["clients_file"]
    )
    test.add_argument("files", nargs="+", metavar="FILE")
    _add_logs(test, "also list the past requests whose verdict would change")
    for asked_as in (check, show, test):
        asked_as.add_argument(
            "--client",
            action="append",
            default=[],
            metavar="WHO",
            help="ask as this login, group or address; it repeats",
        )
    sign = _command(tools, "sign", "policies.sign", "write FILE.sig, if the file's tests pass", [])
    sign.add_argument("file", metavar="FILE")
    sign.add_argument("--key", required=True, metavar="PEM", help="an ECDSA P-256 private key")
    suggest = _command(tools, "suggest", "policies.suggest", "turn audit logs into an allow list", _POLICY)
    suggest.add_argument("--min-users", type=int, default=1, metavar="N", help="leave out what fewer users needed")
    suggest.add_argument(
        "--fold",
        type=int,
        default=3,
        metavar="N",
        help="one rule for N subdomains that were read (default 3; 0: never)",
    )

    log = _command(commands, "log", "auditing.log", "read audit logs", ["state_dir"])
    log.add_argument("--verify", action="store_true", help="check the hash chain (exit 1 if it is broken)")
    log.add_argument("-f", "--follow", action="store_true", help="wait for new records")
    log.add_argument("--denied", action="store_true", help="only what was refused, or would be in report mode")
    log.add_argument("--json", action="store_true", help="print the records as JSON lines")
    report = _command(commands, "report", "auditing.report", "write audit logs as one HTML page", ["state_dir"])
    report.add_argument("-o", "--output", required=True, metavar="FILE.html")
    for reader in (suggest, log, report):
        _add_logs(reader, "read this in place of your own")
        reader.add_argument("more_logs", nargs="*", metavar="LOG", help="the same as --audit-log")
        reader.add_argument("--run", metavar="ID", help="only this run's records, or the `last` run's")
        reader.add_argument("--since", metavar="WHEN", help="only since then: 30m, 2h, 7d or a date")
        reader.add_argument("--host", metavar="HOST", help="only this host, or these: '**.example.com'")

    shell = _command(commands, "completion", "parser.completion", "print a script that completes these commands", [])
    shell.add_argument("shell", choices=["bash", "zsh", "tcsh"])
    return parser


def _add_logs(parser: argparse.ArgumentParser, purpose: str) -> None:
    kinds = "a log, a .gz, a directory of them, or - for standard input; it repeats"
    parser.add_argument(
        "--audit-log", dest="logs", action="append", default=[], metavar="LOG", help=f"{purpose}: {kinds}"
    )


def _add_asking(commands: Any) -> None:
    console = _command(
        commands, "console", "asking.console", "open a live page for all your runs, and answer there", _LOG
    )
    console.add_argument("--no-open", action="store_true", help="only print its address")
    _command(commands, "watch", "asking.watch", "see refusals and answer questions in this terminal", _LOG)
    publish = _command(commands, "publish", "asking.publish", "publish a port of a run that is up", ["state_dir"])
    publish.add_argument("port", metavar="PORT[:INSIDE]")
    publish.add_argument("--run", metavar="ID", help="which run, if several are up")

    approvals = commands.add_parser("approvals", help="list, answer or revoke questions and grants")
    verbs = approvals.add_subparsers(title="commands", metavar="COMMAND", required=True)
    listing = _command(verbs, "list", "asking.list_approvals", "open questions and standing grants", ["state_dir"])
    listing.add_argument("--json", action="store_true", help="print one JSON line for each")
    grant = _command(verbs, "grant", "asking.grant", "answer a question with yes", ["state_dir"])
    grant.add_argument("--scope", choices=["once", "run", "project", "always"], default="once", help="default: once")
    reject = _command(verbs, "reject", "asking.reject", "answer a question with no", ["state_dir"])
    reject.add_argument("--note", default="", metavar="TEXT", help="for the model to read")
    for verb in (grant, reject, _command(verbs, "revoke", "asking.revoke", "take a grant back", ["state_dir"])):
        verb.add_argument("id", metavar="ID")


def _command(commands: Any, name: str, handler: str, summary: str, settings: list[str]) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(handler=handler)
    group = parser.add_argument_group("settings (also DSH_EGRESS_* variables)")
    for setting in settings:
        field = Settings.model_fields[setting]
        how: dict[str, Any] = {"action": "store_true"} if field.annotation is bool else {"metavar": field.title}
        if field.annotation == bool | None:
            how = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is list:
            how["action"] = "append"
        group.add_argument(flag_of(setting), default=argparse.SUPPRESS, help=field.description, **how)
    return parser
