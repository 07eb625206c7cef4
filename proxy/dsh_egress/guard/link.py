"""An open connection to an origin, verified if it is TLS. Only the gate makes one."""

from dsh_egress.http.http1 import OriginConnection
from dsh_egress.model.host import Address
from dsh_egress.model.url import Url
from dsh_egress.net.wire import Wire


class Link:
    def __init__(
        self, origin: Url, wire: Wire, address: Address | None, network: frozenset[Address], now: float
    ) -> None:
        self._origin = origin
        self.wire = wire
        self.http = OriginConnection(wire)
        self.address = address
        """None if a parent proxy resolved the name."""
        self.network = network
        """This machine's addresses when it was dialled. After a change the connection is probably dead."""
        self.dialled_at = now
        self.is_fresh = True
        """It was dialled for the request that now uses it, so it cannot have gone stale."""
        self.is_spare = False
        """It was dialled ahead of need, and has carried no request."""

    def leads_to(self, url: Url) -> bool:
        origin = self._origin
        return (url.host.text, url.port, url.tls) == (origin.host.text, origin.port, origin.tls)
