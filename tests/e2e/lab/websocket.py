"""WebSocket ends built on `websockets`, which shares no code with the proxy."""

import ssl

from websockets.frames import Opcode
from websockets.protocol import OPEN, SERVER, Protocol
from websockets.sync.client import connect
from websockets.utils import accept_key


def echo_websocket(handler):
    accept = accept_key(handler.headers["Sec-WebSocket-Key"])
    handler.start(101, {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept})
    handler.close_connection = True
    protocol = Protocol(SERVER, state=OPEN, max_size=None)
    while protocol.state is OPEN and (data := handler.rfile.read1(1 << 20)):
        protocol.receive_data(data)
        for frame in protocol.events_received():
            handler.seen.body += frame.data
            if frame.opcode in (Opcode.TEXT, Opcode.BINARY):
                (protocol.send_text if frame.opcode is Opcode.TEXT else protocol.send_binary)(frame.data)
        handler.wfile.write(b"".join(protocol.data_to_send()))


def open_websocket(proxy, headers=None):
    tls = ssl.create_default_context(cafile=proxy.ca_file)
    through = f"http://127.0.0.1:{proxy.port}"
    return connect("wss://good.test/echo", ssl=tls, proxy=through, additional_headers=headers, max_size=None)
