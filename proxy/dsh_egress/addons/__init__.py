"""Our checks. Each is a mitmproxy addon, and every host runs the same list."""

from dsh_egress.addons.credentials import Credentials
from dsh_egress.addons.destinations import Destinations
from dsh_egress.addons.identity import Identity
from dsh_egress.addons.logins import Logins
from dsh_egress.addons.protocols import Protocols
from dsh_egress.addons.reads import Reads
from dsh_egress.addons.redirects import Redirects
from dsh_egress.addons.telemetry import Telemetry
from dsh_egress.addons.tripwire import Tripwire

# The order matters. Identity is removed before the tripwire would take it for a secret. The tripwire comes before
# Destinations, whose refusals quote the request. Logins and Reads describe the request for Destinations to judge.
CHECKS = (Telemetry, Identity, Tripwire, Logins, Reads, Destinations, Protocols, Redirects, Credentials)
