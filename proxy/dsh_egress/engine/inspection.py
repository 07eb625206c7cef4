"""Applies the privacy package to what a flow carries."""

import asyncio
import contextlib
import re
from dataclasses import replace
from functools import partial

from dsh_egress.engine.flow import Flow
from dsh_egress.model import dsh, limits
from dsh_egress.model.host import Host
from dsh_egress.model.url import Url
from dsh_egress.model.verdict import Reason, Refused, Verdict
from dsh_egress.policy.decide import bind_command
from dsh_egress.policy.layers import Policy
from dsh_egress.secrets import telemetry
from dsh_egress.secrets.encoding import Decoder
from dsh_egress.secrets.identity import Body, strip_extensions
from dsh_egress.secrets.issued import Issued
from dsh_egress.secrets.placeholders import Fields
from dsh_egress.secrets.redaction import marker, redact
from dsh_egress.secrets.secret import SIGNED_URL_PARAMETERS, USER_ID_SOURCE, Secret, is_authentication_header
from dsh_egress.secrets.tripwire import Exempt
from dsh_egress.secrets.upload import UploadScanner
from dsh_egress.secrets.vault import Vault

_INLINE_BYTES = 256 * limits.KIB  # a larger body is cleaned in a thread, so that other streams keep moving
_LARGE_BODIES = asyncio.Lock()  # one at a time, since cleaning one makes copies of it
_LIKE_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_A_FILE = re.compile(r"multipart/|application/(x-)?(ndjson|jsonl)", re.IGNORECASE)
_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


class Inspector:
    def __init__(self, policy: Policy, vault: Vault, issued: Issued) -> None:
        self._policy, self._vault, self._issued = policy, vault, issued

    def detected(self, secret: Secret, place: str, url: Url | None = None) -> Refused:
        remedy = bind_command(self._policy, url, secret.name) if url and secret.name else ""
        return Refused(
            Verdict(False, Reason.SECRET_DETECTED, f"The {place} holds {secret.description}.", remedy=remedy)
        )

    def check_host(self, host: Host) -> None:
        if secret := self._vault.tripwire.secret_in(host.text.encode()):
            raise self.detected(secret, "host name")

    def check_head(self, url: Url, method: bytes, fields: Fields) -> None:
        tripwire = self._vault.tripwire
        target = url.target.encode()
        if not tripwire or not tripwire.secret_in(
            b" ".join([method, url.host.text.encode(), target, *(b"%s: %s" % field for field in fields)])
        ):
            return
        self.check_host(url.host)
        anywhere = self._exempt(url)

        def in_authentication(secret: Secret) -> bool:
            return secret.belongs_to(url) or anywhere(secret)

        path, _, query = target.partition(b"?")
        pairs = [(pair.partition(b"=")[0].lower() in SIGNED_URL_PARAMETERS, pair) for pair in query.split(b"&")]
        headers = [(is_authentication_header(name), name + b": " + value) for name, value in fields]
        for place, parts in (("URL", [(False, method + b" " + path), *pairs]), ("request's header", headers)):
            for authenticates, exempt in ((True, in_authentication), (False, anywhere)):
                text = b" ".join(part for flag, part in parts if flag is authenticates)
                if secret := tripwire.secret_in(text, exempt):
                    raise self.detected(secret, place, url)

    async def check_message(self, flow: Flow, message: Body) -> None:
        search = partial(self._vault.tripwire.secret_in, message, self._exempt(flow.described()[0]))
        if secret := search() if len(message) <= _INLINE_BYTES else await asyncio.to_thread(search):
            raise self.detected(secret, "WebSocket message")

    def scanner(self, flow: Flow) -> UploadScanner | None:
        if not self._vault.tripwire:
            return None
        coding = flow.headers.get(b"content-encoding", "")
        return UploadScanner(self._vault.tripwire, coding, self._exempt(flow.described()[0]))

    def must_hold(self, flow: Flow, start: Body) -> bool | None:
        """Whether the body must be read whole, or None until more of it than white space has been seen."""
        if self._may_be_otlp(flow):
            return True
        if not self._may_clean(flow):
            return False
        if b"content-encoding" in flow.headers or _is_json(flow, start):
            return True
        return False if start.strip() else None

    async def clean(self, flow: Flow, body: Body) -> Body:
        encoded = b"content-encoding" in flow.headers
        if len(body) <= _INLINE_BYTES and not encoded:
            return self._clean(flow, body)
        async with _LARGE_BODIES if encoded or len(body) > limits.SMALL_BODY_BYTES else contextlib.nullcontext():
            return await asyncio.to_thread(self._clean, flow, body)

    def _may_be_otlp(self, flow: Flow) -> bool:
        url, request = flow.described()
        blocked = self._policy.blocks_telemetry and telemetry.has_otlp_path(request.method or "", url.path)
        return blocked and url.host not in self._policy.collectors

    def _may_clean(self, flow: Flow) -> bool:
        strips = self._policy.strips_body and (flow.to_model or flow.from_dsh)
        redacts = flow.to_model and (bool(self._vault.tripwire) or self._policy.strips_headers)
        return (strips or redacts) and not _A_FILE.match(flow.headers.get(b"content-type", ""))

    def _clean(self, flow: Flow, sent: Body) -> Body:
        url, request = flow.described()
        body = decoded = _decoded(sent, flow.headers.get(b"content-encoding", ""))
        if self._may_be_otlp(flow) and telemetry.is_otlp_body(flow.headers.get(b"content-type", ""), body):
            flow.request = replace(request, otlp=True)
            return sent
        is_json = bool(body) and self._may_clean(flow) and _is_json(flow, body)
        if is_json and self._policy.strips_body:
            body, names = strip_extensions(body)
            flow.removed += names
        user_id = flow.headers.get(dsh.USER_ID_HEADER, "")
        hides_id = is_json and self._policy.strips_headers and _UUID.fullmatch(user_id)
        if hides_id and user_id.encode() in body:
            body = body.replace(user_id.encode(), marker(USER_ID_SOURCE))
            flow.removed.append(f"secret from {USER_ID_SOURCE}")
        tripwire, exempt = self._vault.tripwire, self._exempt(url)
        if is_json and flow.to_model:
            if hits := list(tripwire.find(body, exempt)):
                body, flow.markers = redact(body, [(hit.start, hit.end, hit.secret.source) for hit in hits])
                flow.removed += sorted({f"secret from {hit.secret.source}" for hit in hits})
                for hit in tripwire.find(body, exempt):
                    raise self.detected(hit.secret, "body")
        elif secret := tripwire.secret_in(body, exempt):
            raise self.detected(secret, "body", url)
        if body is decoded:
            if decoded is not sent and (secret := tripwire.secret_in(sent, exempt)):
                raise self.detected(secret, "body", url)  # in the coding's own framing
            return sent
        if flow.markers and flow.head:
            flow.head.headers["accept-encoding"] = "identity"
        assert flow.head
        if decoded is not sent:
            del flow.head.headers["content-encoding"]
        if b"content-length" in flow.headers:
            flow.head.headers["content-length"] = str(len(body))
        return body

    def _exempt(self, url: Url) -> Exempt:
        """The secrets that may go to this URL in any part of a request."""
        policy = self._policy

        def exempt(secret: Secret) -> bool:
            if secret.source == USER_ID_SOURCE:  # where the policy lets identity or telemetry through
                return not (policy.strips_headers and policy.blocks_telemetry) or url.host in policy.collectors
            if secret.by_shape and self._issued.was_for(secret.value, url.host):
                return True
            return secret.may_be_in_body(url) or secret.name in policy.secrets_bound_to(url.host, url.port)

        return exempt


def _is_json(flow: Flow, body: Body) -> bool:
    kind = flow.headers.get(b"content-type", "").lower().partition(";")[0].strip()
    return kind.endswith(("/json", "+json")) or _LIKE_JSON.match(body) is not None


def _decoded(sent: Body, coding: str) -> Body:
    decoder = Decoder(coding)
    if not decoder or not sent:
        return sent
    body = bytearray()
    for piece in decoder.feed(sent):
        body += piece
    decoder.finish()
    return body


def too_large() -> Refused:
    why = f"The request must be read whole to be checked, and is over {limits.HELD_BODY_BYTES >> 20} MiB."
    return Refused.because(Reason.LIMIT_EXCEEDED, why)
