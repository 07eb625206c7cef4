"""Refuses a package that was published in the last two days, which is when most malicious releases are caught.

    dsh-egress run --addon addons/examples/fresh_packages.py -- dsh web

It is an ordinary mitmproxy addon, and imports nothing of ours. It goes by the Last-Modified of the download, so it
works for any registry or mirror. One that sends no such header is let through.
"""

import json
import time
from email.utils import parsedate_to_datetime

from mitmproxy import http

QUARANTINE_SECONDS = 2 * 24 * 3600
PACKAGES = (".tgz", ".whl", ".tar.gz", ".crate", ".gem", ".jar", ".conda", ".nupkg")


class FreshPackages:
    def responseheaders(self, flow: http.HTTPFlow) -> None:
        name = flow.request.path.partition("?")[0].rpartition("/")[2]
        published = flow.response.headers.get("last-modified") if flow.response else None
        if not (name.endswith(PACKAGES) and published):
            return
        if time.time() - parsedate_to_datetime(published).timestamp() < QUARANTINE_SECONDS:
            message = f"[egress: denied] {name} was published less than two days ago. Use an earlier version."
            body = json.dumps({"error": message})
            flow.response = http.Response.make(451, body, {"Content-Type": "application/json"})


addons = [FreshPackages()]
