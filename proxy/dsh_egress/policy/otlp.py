"""Knows an OTLP export by its shape, wherever it is sent (opentelemetry.io/docs/specs/otlp)."""

import re
from urllib.parse import unquote

_PATH = re.compile(r"/v1(?:development|experimental)?/+(?:logs|traces|metrics|profiles)/*(?:;[^/]*)?$", re.IGNORECASE)
_JSON_MEMBER = re.compile(rb'"resource_?(?:logs|spans|metrics|profiles)"\s*:', re.IGNORECASE)
_AGENT = re.compile(rb"otel\W?otlp|opentelemetry[^(]{0,20}(?:otlp|exporter|collector)", re.IGNORECASE)


def shows_in_head(user_agent: bytes, path: str) -> bool:
    is_grpc_export = unquote(path[:256]).lower().lstrip("/").startswith("opentelemetry.proto.collector.")
    return is_grpc_export or _AGENT.search(user_agent) is not None


def has_otlp_path(path: str) -> bool:
    return _PATH.search(unquote(path)) is not None


def is_otlp_body(content_type: bytes, body: bytes) -> bool:
    return b"protobuf" in content_type.lower() or _JSON_MEMBER.search(body) is not None
