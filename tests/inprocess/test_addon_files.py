"""Ordinary mitmproxy addons in our host. One may edit or refuse, but never allow, and never sees a real key."""

import time
from email.utils import formatdate
from pathlib import Path

import pytest

from dsh_egress.messages import UserError
from tests.e2e.lab.network import PRIVATE
from tests.planted import value

EXAMPLE = Path(__file__).parents[2] / "addons/examples/fresh_packages.py"


@pytest.fixture
def start(world):
    return lambda code, policy="unlisted: allow": world.start(policy, addon=[world.write("addon.py", code)])


def test_addon_edits_the_request_and_the_response(start, origin):
    proxy = start("""
class Edit:
    def load(self, loader):
        loader.add_option("suffix", str, "!", "")
    def request(self, flow):
        flow.request.text += " there"
    async def response(self, flow):
        from mitmproxy import ctx
        flow.response.text += ctx.options.suffix
addons = [Edit()]""")
    assert (proxy.post("https://good.test/", b"hi").body, origin.requests[0].body) == (b"hello!", b"hi there")


@pytest.mark.parametrize("hook", ["requestheaders", "request"])
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (f"flow.request.host = '{PRIVATE}'", "non_public_address"),
        ("flow.request.path = '/admin'", "denied_by_rule"),
        ("1 / 0", "internal_error"),
    ],
)
def test_edit_is_judged_and_an_exception_refuses(start, origin, hook, edit, reason):
    proxy = start(f"def {hook}(flow): {edit}", "deny: [{host: good.test, paths: [/admin]}]")
    assert (proxy.get("http://good.test/").reason, origin.requests) == (reason, [])


@pytest.mark.parametrize("hook", ["http_connect", "requestheaders", "request"])
def test_addon_can_answer(start, origin, hook):
    proxy = start(f"from mitmproxy import http\ndef {hook}(flow): flow.response = http.Response.make(418, b'no')")
    with proxy.connect() as sock:
        sock.sendall(
            b"CONNECT good.test:80 HTTP/1.1\r\n\r\n"
            if hook == "http_connect"
            else b"GET http://a.test/ HTTP/1.0\r\n\r\n"
        )
        assert b" 418 " in sock.recv(999)
    assert (origin.requests, proxy.records(1)[0]["rule"]) == ([], "addon")


def test_addon_never_sees_a_real_key(start, world, origin):
    world.setenv("ACME_KEY", value("key"))
    code = "def response(flow): flow.response.text = repr(flow.get_state())"
    proxy = start(code, "credentials: [{variable: ACME_KEY, hosts: [good.test]}]")
    [placeholder] = proxy.proxy.config.snapshot.vault.by_placeholder
    seen = proxy.get("https://good.test/", {"Authorization": placeholder.decode()}).body
    assert (placeholder in seen, value("key").encode() in seen) == (True, False)
    assert origin.requests[0].headers["Authorization"] == value("key")


@pytest.mark.parametrize(
    ("code", "error"),
    [("def tcp_message(flow): pass", "`tcp_message`"), ("(", "SyntaxError"), ("class A: pass", "has no hook")],
)
def test_addon_that_cannot_work_stops_the_start(start, code, error):
    with pytest.raises(UserError, match=error):
        start(code)


def test_project_cannot_name_an_addon(world):
    world.write(".dsh-egress.yaml", "version: 1\naddons: [addon.py]")
    assert (world.startup().addon_files, "`addons`" in world.told[0]) == ({}, True)


@pytest.mark.parametrize(
    ("path", "days", "status"),
    [("/a/-/a-1.tgz", 1, 451), ("/a-1-py3-none-any.whl?x", 0, 451), ("/a/-/a-1.tgz", 3, 200), ("/a", 0, 200)],
)
def test_example_refuses_packages_from_the_last_two_days(world, origin, path, days, status):
    published = {"Last-Modified": formatdate(time.time() - days * 86400, usegmt=True)}
    origin.routes["/*"] = lambda handler: handler.reply(b"package", headers=published)
    reply = world.start(f"addons: [{EXAMPLE}]").get(f"https://mirror.test{path}")
    assert (reply.status, reply.body == b"package") == (status, status == 200)
