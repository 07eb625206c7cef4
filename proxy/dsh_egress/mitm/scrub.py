"""Takes known secrets out of a finished flow, before mitmproxy prints or saves it.

We never put a real key into a flow, but a client may have sent one, and an origin may have echoed one.
"""

from mitmproxy import http

from dsh_egress.model.host import Malformed
from dsh_egress.model.verdict import Refused
from dsh_egress.secrets.encoding import Decoder
from dsh_egress.secrets.tripwire import Tripwire

_WITHHELD = b"[withheld]"


def scrub_request(request: http.Request, tripwire: Tripwire) -> None:
    data = request.data
    if tripwire.secret_in(data.path):
        data.path = b"/" + _WITHHELD
    if tripwire.secret_in(data.host.encode()):
        data.host = _WITHHELD.decode()
    scrub_message(request, tripwire)


def scrub_message(message: http.Message, tripwire: Tripwire) -> None:
    fields = message.headers.fields
    message.headers.fields = tuple((name, value) for name, value in fields if name.lower() != b"proxy-authorization")
    if tripwire.secret_in(bytes(message.headers)):
        message.headers.fields = tuple(
            (_clean(name, tripwire), _clean(value, tripwire)) for name, value in message.headers.fields
        )
    if (body := message.raw_content) and (tripwire.secret_in(body) or _decoded_holds_secret(message, tripwire)):
        message.headers.pop("content-encoding", None)
        message.data.content = _WITHHELD


def scrub_websocket(flow: http.HTTPFlow, tripwire: Tripwire) -> None:
    for message in flow.websocket.messages if flow.websocket else ():
        message.content = _clean(message.content, tripwire)


def _clean(text: bytes, tripwire: Tripwire) -> bytes:
    return _WITHHELD if tripwire.secret_in(text) else text


def _decoded_holds_secret(message: http.Message, tripwire: Tripwire) -> bool:
    try:
        decoder = Decoder(message.headers.get("content-encoding", ""))
        return bool(decoder) and tripwire.secret_in(b"".join(decoder.feed(message.raw_content or b""))) is not None
    except (Malformed, Refused):  # it cannot be read, so it may
        return True
