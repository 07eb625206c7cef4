"""`env`: the variables that point a shell at `serve`."""

import os

from dsh_egress.config.dsh_setup import read_setup
from dsh_egress.config.settings import Settings, listen_address
from dsh_egress.config.sources import Sources
from dsh_egress.files import locked, write_atomically
from dsh_egress.messages import say
from dsh_egress.model.host import parse_host
from dsh_egress.net.authority import Authority
from dsh_egress.net.roots import CERTIFICATE_FILE
from dsh_egress.sandbox import environment, trust
from dsh_egress.secrets.placeholders import placeholder


def exports(settings: Settings) -> dict[str, str]:
    host, port = listen_address(settings.listen, "--listen")
    if host.address is not None and host.address.is_unspecified:
        host = parse_host("127.0.0.1")
    state_dir, sources = settings.state_dir.absolute(), Sources(settings)
    policy = sources.policy
    if not (state_dir / CERTIFICATE_FILE).exists():
        Authority.kept_in(state_dir, settings.ca_cert, settings.ca_key)
        say(f"made a new CA in {state_dir}; a `serve` with another --state-dir will not be trusted")
    ca = (state_dir / CERTIFICATE_FILE).read_bytes()
    with locked(state_dir):
        for name, data in trust.trust_files(sources.network.roots.replace(ca, b""), ca).items():
            write_atomically(state_dir / name, data, 0o644)
    variables = environment.pointing_at(host.authority(port), state_dir, "", policy, read_setup(os.environ).collector)
    return variables | {entry.variable: placeholder(entry.variable) for entry in policy.credentials}
