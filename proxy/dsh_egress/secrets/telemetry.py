"""Knows an OTLP export by its shape, wherever it is sent (opentelemetry.io/docs/specs/otlp)."""

import re
from urllib.parse import unquote

_PATH = re.compile(r"/v1(?:development|experimental)?/+(?:logs|traces|metrics|profiles)/*(?:;[^/]*)?$", re.IGNORECASE)
_JSON_MEMBER = re.compile(rb'"resource_?(?:logs|spans|metrics|profiles)"\s*:', re.IGNORECASE)
_AGENT = re.compile(r"otel\W?otlp|opentelemetry[^(]{0,20}(?:otlp|exporter|collector)", re.IGNORECASE)


def has_otlp_agent(method: str, user_agent: str) -> bool:
    return method == "POST" and _AGENT.search(user_agent) is not None


def has_otlp_path(method: str, path: str) -> bool:
    return method == "POST" and _PATH.search(unquote(path)) is not None


def is_otlp_body(content_type: str, body: bytes | bytearray) -> bool:
    return "protobuf" in content_type.lower() or _JSON_MEMBER.search(body) is not None
