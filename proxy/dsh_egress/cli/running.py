"""`run`, `serve` and `env`."""

import shlex
from argparse import Namespace

from dsh_egress.config.settings import Settings
from dsh_egress.messages import UserError, say
from dsh_egress.sandbox.fresh_ca import FreshCa


def run(arguments: Namespace, settings: Settings) -> int:
    argv = arguments.argv[1:] if arguments.argv[:1] == ["--"] else arguments.argv
    if not argv or not argv[0]:
        raise UserError("name the command to run, as in: dsh-egress run -- dsh web")
    ca = FreshCa()  # first, so that it is made while the rest is imported
    from dsh_egress.sandbox.run import run

    return run(settings, argv, ca)


def serve(_: Namespace, settings: Settings) -> int:
    from dsh_egress.server.serve import serve

    return serve(settings)


def env(_: Namespace, settings: Settings) -> int:
    from dsh_egress.sandbox.shell import exports

    for name, value in exports(settings).items():
        print(f"export {name}={shlex.quote(value)}")
    say("variables alone are the weak form: DSH's telemetry exporter ignores them. `run` leaves no way round.")
    return 0
