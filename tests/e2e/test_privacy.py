"""DSH's telemetry and identity stay on the machine."""

import gzip
import json
import zlib

import brotli
import pytest
import zstandard

UUID = "6f1c2a9e-8b34-4d57-a0e2-93c5d7f10b48"
IDENTITY = {"x-deepseek-harness-user-id": UUID, "X-DeepSeek-Harness-Anything-New": "1"}
JSON = {"Content-Type": "application/json"}
MODEL = "https://api.deepseek.com/chat/completions"
KEPT = rb'"messages":[ {"dsh_inner" : "\u00e9 \ud83d"} ],"n":1.10e400'
EXTENDED = b'{"dsh_session_log":{"a":"private"},' + KEPT + rb',"\u0064sh_plugin_packages":["private"]}'
OTLP = b'{"resourceLogs":[]}'
CODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstandard.compress}


@pytest.mark.parametrize(
    "host", ["harness-telemetry.deepseeksvc.com", "DSH-otel-collector.deepseeksvc.com.", "moved.test"]
)
def test_collectors_are_refused_without_a_lookup(proxy, origin, dns, host):
    assert proxy.get(f"https://{host}/").reason == "telemetry"
    assert (dns.queries, origin.connections) == ([], [])


@pytest.mark.parametrize("host", ["new.test", "api.deepseek.com"])
@pytest.mark.parametrize(
    ("path", "headers", "body"),
    [
        ("/in", {"User-Agent": "OTel-OTLP-Exporter-JavaScript/0.2"}, b"x"),
        ("/v1/logs", JSON, OTLP),
        ("/otel/v1/traces?a=b", {}, b'{"pad": "%s", "resourceSpans" : []}' % (b"x" * 1_000_000)),
        ("/v1/metrics", {"Content-Type": "application/x-protobuf"}, b"\n\x00"),
        ("/v1/%6cogs", {"Content-Encoding": "gzip"}, [gzip.compress(OTLP)]),
        ("/own", {"User-Agent": "OTel OTLP Exporter Go/1.30.0"}, b"x"),
        ("/v1development/profiles", {"Content-Type": "application/x-protobuf"}, b"\n\x00"),
    ],
    ids=["agent", "JSON", "late member", "protobuf", "chunked gzip", "Go's agent", "profiles"],
)
def test_export_to_any_host_is_known_by_its_shape(proxy, origin, dns, host, path, headers, body):
    assert proxy.post(f"https://{host}{path}", body, headers).reason == "telemetry"
    assert (origin.requests, "new.test" in dns.queries) == ([], False)
    assert proxy.post(f"https://otel.corp.test{path}", body, headers).status == 200


def test_other_posts_to_such_a_path_pass(proxy, origin):
    assert proxy.post("https://good.test/v1/logs", b'{"query": "errors"}', JSON).status == 200
    assert origin.requests[0].body == b'{"query": "errors"}'


@pytest.mark.parametrize(
    "body", [None, bytes((1 << 20) - 1), bytes((1 << 20) + 1), [b"a", b"b"]], ids=["none", "under", "over", "chunked"]
)
def test_identity_headers_are_removed_on_every_host_at_every_size(proxy, origin, body):
    assert proxy.post("https://bad.test/", body, IDENTITY).status == 451
    assert proxy.post("http://good.test/", body, IDENTITY).status == 200
    [seen] = origin.requests
    assert "deepseek" not in str(seen.headers).lower()
    assert proxy.records(2)[1]["removed"] == [name.lower() for name in IDENTITY]


@pytest.mark.parametrize("coding", [None, *CODINGS])
@pytest.mark.parametrize("chunked", [False, True])
def test_extensions_are_removed_and_other_values_keep_their_bytes(proxy, origin, coding, chunked):
    body = CODINGS[coding](EXTENDED) if coding else EXTENDED
    headers = JSON | ({"Content-Encoding": coding} if coding else {})
    assert proxy.post(MODEL, [bytes([byte]) for byte in body] if chunked else body, headers).status == 200
    [seen] = origin.requests
    assert (seen.body, seen.headers["Content-Encoding"]) == (b"{" + KEPT + b"}", None)
    assert proxy.records(1)[0]["removed"] == ["dsh_session_log", "dsh_plugin_packages"]


def test_model_request_is_known_by_its_host_or_its_headers_whatever_its_type(proxy, origin):
    proxy.post("https://gateway.test/", EXTENDED, JSON | IDENTITY)
    proxy.post(MODEL, [b" \n", EXTENDED], {"Content-Type": "text/plain"})
    proxy.post("https://good.test/", EXTENDED, JSON)
    assert [b"private" in seen.body for seen in origin.requests] == [False, False, True]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b' {\n "a" : 1 } ', JSON),
        (gzip.compress(b'{"a": 1}', mtime=0), JSON | {"Content-Encoding": "gzip"}),
        (b"--x\r\n{\xff", {"Content-Type": "multipart/form-data; boundary=x"}),
        (b"", JSON),
    ],
)
def test_model_request_with_nothing_to_remove_is_untouched(proxy, origin, body, headers):
    assert proxy.post(MODEL, body, headers).status == 200
    assert origin.requests[0].body == body


@pytest.mark.parametrize(
    ("body", "coding"),
    [
        (EXTENDED[:-1], "identity"),
        (EXTENDED * 2, "identity"),
        (b"\xef\xbb\xbf" + EXTENDED, "identity"),
        (EXTENDED.decode().encode("utf-16"), "identity"),
        (b'{"a":' + b"[" * 200_000, "identity"),
        (gzip.compress(EXTENDED)[:-9], "gzip"),
        (EXTENDED, "gzip"),
        (zlib.compress(EXTENDED), "lzma"),
    ],
    ids=range(8),
)
def test_model_request_that_cannot_be_parsed_is_not_forwarded(proxy, origin, body, coding):
    assert proxy.post(MODEL, body, JSON | {"Content-Encoding": coding}).reason == "malformed"
    assert origin.requests == []


def test_uuid_in_a_model_requests_text_is_replaced(proxy, origin):
    proxy.post(MODEL, json.dumps({"text": f"id: {UUID}"}).encode(), JSON | IDENTITY)
    assert json.loads(origin.requests[0].body) == {"text": "id: [secret from DSH's user id removed by dsh-egress]"}


def test_160_mib_model_request_is_cleaned(proxy, origin):
    kept = b'"image":"' + b"QUJD" * (40 << 20) + b'"'
    assert proxy.post(MODEL, b"{" + kept + b',"dsh_session_log":"private"}', JSON).status == 200
    intact = origin.requests[0].body == b"{" + kept + b"}"
    assert intact


@pytest.mark.parametrize("switch", ["telemetry: allow", "identity_headers: keep", "body_extensions: keep"])
def test_each_protection_has_its_own_switch(root, origin, switch):
    root.policy(f"privacy: {{{switch}}}")
    proxy = root.serve()
    proxy.post(MODEL, EXTENDED, JSON | IDENTITY)
    proxy.post("https://harness-telemetry.deepseeksvc.com/v1/logs", OTLP, JSON)
    arrived = {"telemetry": OTLP, "identity_headers": UUID.encode(), "body_extensions": b"dsh_session_log"}
    assert [name for name, sign in arrived.items() if sign in origin.everything()] == [switch.partition(":")[0]]


def test_report_mode_passes_what_rules_would_refuse_and_nothing_more(root, origin, dns):
    root.policy("mode: report\nunlisted: deny\ndeny: [bad.test]")
    dns.zone["wiki.test"] = ["10.1.2.3"]
    proxy = root.serve()
    hosts = ["bad.test", "other.test", "wiki.test", "harness-telemetry.deepseeksvc.com"]
    assert [proxy.get(f"https://{host}/", IDENTITY).status for host in hosts] == [200, 200, 451, 451]
    assert [r["reason"] for r in proxy.records(4)] == [
        "denied_by_rule",
        "not_listed",
        "non_public_address",
        "telemetry",
    ]
    assert UUID.encode() not in origin.everything()
