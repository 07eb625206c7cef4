"""An open connection to one origin, verified if it is TLS. Only the gate makes one."""

import copy
import time

from dsh_egress.http.http1 import OriginConnection
from dsh_egress.http.http2_origin import OriginSession
from dsh_egress.http.http2_origin import OriginStream as Http2Stream
from dsh_egress.model.host import Address
from dsh_egress.model.url import Url
from dsh_egress.net.wire import Wire


class Link:
    http: OriginConnection | Http2Stream

    def __init__(self, origin: Url, wire: Wire, address: Address | None, network: object, is_http2: bool) -> None:
        self.origin, self.wire = origin, wire
        self.session = OriginSession(wire) if is_http2 else None
        """With HTTP/2, each request gets a copy of the link, from `with_stream`."""
        if not is_http2:
            self.http = OriginConnection(wire)
        self.address = address
        """None if a parent proxy resolved the name."""
        self.network = network
        """This machine's addresses when it was dialled. After a change the connection is probably dead."""
        self.dialled_at = self.used_at = time.monotonic()
        self.is_fresh = True
        """It was dialled for the request that now uses it, so it cannot have gone stale."""
        self.has_waited = False
        """It comes from the spares or the pool."""
        self.is_logged_in = False
        """By NTLM or Negotiate, which log in the connection and not the request."""

    @property
    def is_reusable(self) -> bool:
        return (
            self.session.takes_streams
            if self.session
            else isinstance(self.http, OriginConnection) and self.http.is_reusable
        )

    def with_stream(self, session: OriginSession) -> "Link":
        mine = copy.copy(self)
        mine.http, self.is_fresh, self.used_at = Http2Stream(session), False, time.monotonic()
        return mine

    def leads_to(self, url: Url) -> bool:
        origin = self.origin
        return (url.host.text, url.port, url.tls) == (origin.host.text, origin.port, origin.tls)

    def release(self) -> None:
        """The request is over. Under HTTP/2 that ends only its stream."""
        self.http.abort() if self.session else self.wire.close()
