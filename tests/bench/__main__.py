"""The benchmark: dsh-egress beside a direct connection, stock mitmdump and Squid, in one run."""

import argparse

from tests.bench import commands, cost, first_token, latency, load, stalls
from tests.bench.rig import Rig

ROWS = {
    "first-byte": latency.first_byte,
    "first-token": first_token.first_token,
    "commands": first_token.separate_commands,
    "grpc": first_token.grpc,
    "events": latency.events,
    "installs": latency.installs,
    "tunnel": cost.tunnel,
    "request": cost.request,
    "connection": cost.connection,
    "download": cost.download,
    "upload": cost.upload,
    "scan": cost.scan,
    "start": commands.start,
    "serving": commands.serving,
    "check": commands.check,
    "policy": commands.policy,
    "report": commands.report,
    "worst": stalls.worst,
    "list": stalls.long_list,
    "streams": load.many_streams,
    "soak": load.soak,
    "idle": load.idle,
}

parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
parser.add_argument("rows", nargs="*", choices=ROWS, help="default: all but soak and idle, which take long")
chosen = parser.parse_args().rows or [name for name in ROWS if name not in ("soak", "idle")]
with Rig() as rig:
    for name in chosen:
        for title, figures in ROWS[name](rig):
            print(f"{title}: " + ", ".join(f"{who} {figure:.3g}" for who, figure in figures.items()), flush=True)
        rig.end_peers()
