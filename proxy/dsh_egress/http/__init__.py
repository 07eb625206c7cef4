"""One stream interface, and HTTP/1 and WebSocket beneath it."""
