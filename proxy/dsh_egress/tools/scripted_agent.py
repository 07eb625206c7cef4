"""The agent of `doctor`'s self-test and of `demo`. It uses the standard library alone, and runs as a script.

Its argument is a JSON object of requests by name. It prints one with the body of each answer, or null if there was
no connection. In a request, $NAME is a variable and @PATH is a file.
"""

import http.client
import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


def send(request: dict[str, Any]) -> str | None:
    url, body = urlsplit(os.path.expandvars(request["url"])), request.get("body", "")
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    proxy = "" if request.get("direct") else os.environ.get("http_proxy", "")
    connection = kind(urlsplit(proxy).netloc or url.netloc, timeout=20)
    if proxy:
        connection.set_tunnel(url.netloc)
    headers = {name: os.path.expandvars(value) for name, value in request.get("headers", {}).items()}
    try:
        if body.startswith("@"):
            file = Path(body[1:]).expanduser()
            body = file.read_text() if file.exists() else "no such file"
        connection.request("POST" if body else "GET", f"{url.path}?{url.query}".rstrip("?"), body or None, headers)
        return connection.getresponse().read().decode()
    except OSError:
        return None


if __name__ == "__main__":
    print(json.dumps({name: send(request) for name, request in json.loads(sys.argv[1]).items()}))
