"""Fetches a signed policy or a list. A slow link is fine as long as it makes progress."""

import ssl
import time
from collections.abc import Mapping

import httpx

from dsh_egress.config.network import Network
from dsh_egress.messages import UserError, explain
from dsh_egress.model import limits
from dsh_egress.model.host import Malformed
from dsh_egress.model.url import parse_url
from dsh_egress.model.verdict import Refused
from dsh_egress.net.tls import own_context
from dsh_egress.secrets.encoding import Decoder


class Unreachable(UserError):
    """As opposed to having sent something that is rejected."""


def web_client(network: Network, url: str, seconds: float, tls: ssl.SSLContext | None = None) -> httpx.Client:
    target, parent = parse_url(url), network.parent
    proxy = parent.raw if parent and parent.carries(target.host, target.port) else None
    return httpx.Client(verify=tls or own_context(network.roots), proxy=proxy, trust_env=False, timeout=seconds)


class Downloader:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._heard_at: float | None = None

    @property
    def has_stalled(self) -> bool:
        """For another thread to ask, since a name lookup honours no timeout."""
        heard_at = self._heard_at
        return heard_at is not None and time.monotonic() - heard_at > limits.POLICY_FETCH_SECONDS + 1

    def get(self, url: str, what: str, most: int, etag: str | None = None) -> tuple[bytes | None, str | None]:
        """The body and its ETag. No body means that `etag` is current."""
        self._heard_at = time.monotonic()
        try:
            return self._get(url, what, most, {"If-None-Match": etag} if etag else {})
        except (httpx.TimeoutException, TimeoutError):
            raise Unreachable(f"no answer within {limits.POLICY_FETCH_SECONDS} s") from None
        except Refused:
            raise UserError(f"{what} is larger than {most >> 20} MiB") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, Malformed) as error:
            raise Unreachable(explain(error)) from None
        finally:
            self._heard_at = None

    def get_list(self, url: str) -> bytes:
        return self.get(url, "it", limits.LIST_BYTES)[0] or b""

    def _get(self, url: str, what: str, most: int, asked: Mapping[str, str]) -> tuple[bytes | None, str | None]:
        deadline, headers = time.monotonic() + limits.DOWNLOAD_SECONDS, {"Accept-Encoding": "gzip", **asked}
        with (
            web_client(self.network, url, limits.POLICY_FETCH_SECONDS) as web,
            web.stream("GET", url, headers=headers, follow_redirects=True) as response,
        ):
            if asked and response.status_code == 304:
                return None, None
            if response.status_code != 200:
                raise Unreachable(f"the server answered {response.status_code} for {what}")
            body, decoder = bytearray(), Decoder(response.headers.get("Content-Encoding", ""))
            for chunk in response.iter_raw():
                for piece in decoder.feed(chunk):
                    body += piece
                    if len(body) > most:
                        raise UserError(f"{what} is larger than {most >> 20} MiB")
                self._heard_at = time.monotonic()
                if self._heard_at > deadline:
                    raise Unreachable(f"{what} took more than {limits.DOWNLOAD_SECONDS} s")
            return bytes(body), response.headers.get("ETag")
