import contextlib
import socket
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.model.host import Malformed, parse_authority, parse_host


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("Example.COM.", "example.com"),
        ("bücher。example", "xn--bcher-kva.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("_dmarc.a_b.example", "_dmarc.a_b.example"),
        ("１２７.０.０.１", "127.0.0.1"),
        ("127.1", "127.0.0.1"),
        ("2130706433", "127.0.0.1"),
        ("0X7f000001", "127.0.0.1"),
        ("0177.0.0.1.", "127.0.0.1"),
        ("[0:0::1]", "::1"),
        ("1.2.3.4.example", "1.2.3.4.example"),
    ],
)
def test_host_is_read_as_a_browser_reads_it(raw, text):
    assert parse_host(raw).text == text


@pytest.mark.parametrize(
    "raw",
    [
        "",
        ".",
        "a..b",
        "a.b..",
        "a b",
        "a\n",
        "a\0.b",
        "a/b",
        "a℀b",
        "a%2eb",
        "a@b",
        "*.a",
        "x" * 64,
        "a." * 128,
        "1.2.3.256",
        "1.2.3.4.5",
        "a.1",
        "08.1.1.1",
        "4294967296",
        "[fe80::1%eth0]",
        "[1.2.3.4]",
        "\ud800",
    ],
)
def test_anything_else_is_malformed(raw):
    with pytest.raises(Malformed):
        parse_host(raw)


@pytest.mark.parametrize("raw", ["a:0", "a:65536", "a:-1", "a:８０", "a:1:2", "::1", "[::1]x", "a:80\n"])
def test_bad_port_is_malformed(raw):
    with pytest.raises(Malformed):
        parse_authority(raw)


@given(st.text() | st.text("0123456789xXa.:[]%。ß１", max_size=16))
def test_reading_is_stable_and_no_resolver_takes_a_name_for_an_address(raw):
    with contextlib.suppress(Malformed):
        host = parse_host(raw)
        assert parse_host(host.text) == parse_authority(host.authority(1))[0] == host
        try:
            numeric = ip_address(socket.getaddrinfo(host.text.encode(), 0, flags=socket.AI_NUMERICHOST)[0][4][0])
        except OSError:
            numeric = None
        assert host.address == numeric
