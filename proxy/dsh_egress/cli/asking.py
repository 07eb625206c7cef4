"""`console`, `watch`, `approvals` and `publish`."""

import asyncio
import gc
import json
import os
import sys
import threading
from argparse import Namespace

from dsh_egress.config.settings import Settings, is_inside_run, port_mapping
from dsh_egress.config.sources import project_directories
from dsh_egress.console.runs import Runs
from dsh_egress.messages import UserError, printable, say


def console(arguments: Namespace, settings: Settings) -> int:
    import webbrowser

    from dsh_egress.console.access import Address
    from dsh_egress.console.feed import Feed
    from dsh_egress.console.web import Console

    runs, address = _runs(settings), Address(settings.state_dir)
    listener = address.listen()
    print(address.url, flush=True)
    has_display = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    opening = threading.Thread(target=webbrowser.open, args=[address.url], daemon=True)
    if has_display and not arguments.no_open:
        opening.start()
    if listener is None:
        say("a console is running already, at that address")
        if opening.is_alive():
            opening.join(5)
        return 0
    say("keep that address to yourself: it can answer for you. Ctrl-C stops the console.")
    gc.enable()
    asyncio.run(Console(address, runs, Feed(settings.audit_path)).serve(listener))
    return 0


def watch(_: Namespace, settings: Settings) -> int:
    from dsh_egress.console.watch import Watch

    gc.enable()
    asyncio.run(Watch(_runs(settings), settings.audit_path).run())
    return 0


def list_approvals(arguments: Namespace, settings: Settings) -> int:
    runs = _looked_at(settings)
    lines = [question | {"state": "pending"} for question in runs.questions()]
    lines += [grant | {"state": "granted"} for grant in runs.grants()]
    for line in lines:
        where = "always" if line.get("scope") == "always" else f"{line.get('scope', 'asked')} in {line['project']}"
        print(
            json.dumps(line)
            if arguments.json
            else printable(f"{line['id']}  {line['state']}  {line['action']}  ({where})")
        )
    if not lines and not arguments.json:
        say("no open question, and no grant")
    return 0


def grant(arguments: Namespace, settings: Settings) -> int:
    asyncio.run(_looked_at(settings).answer(arguments.id, arguments.scope))
    return 0


def reject(arguments: Namespace, settings: Settings) -> int:
    asyncio.run(_looked_at(settings).answer(arguments.id, None, arguments.note))
    return 0


def revoke(arguments: Namespace, settings: Settings) -> int:
    asyncio.run(_looked_at(settings).revoke(arguments.id))
    return 0


def publish(arguments: Namespace, settings: Settings) -> int:
    try:
        port, inside = port_mapping(arguments.port)
    except ValueError as error:
        raise UserError(str(error)) from None
    runs = _looked_at(settings)
    chosen = {path: state for path, state in runs.states.items() if arguments.run in (None, state["run"])}
    here = {path: state for path, state in chosen.items() if state["project"] == str(project_directories()[-1])}
    if len(chosen := here or chosen) != 1:
        names = "".join(
            f"\n  {state['run']}  {state['command']} in {state['project']}" for state in runs.states.values()
        )
        raise UserError(f"name one of these with --run:{names}" if names else "no confined `run` is up")
    asyncio.run(runs.send(next(iter(chosen)), {"do": "publish", "port": port, "inside": inside}))
    print(f"http://127.0.0.1:{port}/ leads to the command's port {inside}")
    return 0


def _runs(settings: Settings) -> Runs:
    if is_inside_run():
        raise UserError("only the user can do that, outside `run`")
    return Runs(settings.state_dir)


def _looked_at(settings: Settings) -> Runs:
    runs = _runs(settings)
    asyncio.run(runs.look())
    return runs
