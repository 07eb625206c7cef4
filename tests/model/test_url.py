import contextlib
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.model.host import Malformed, parse_host
from dsh_egress.model.url import follow, parse_url

BASE = parse_url("https://a.test:8443/dir/page?q")


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("next", "https://a.test:8443/dir/next"),
        ("../up?x#f", "https://a.test:8443/up?x"),
        ("?only", "https://a.test:8443/dir/page?only"),
        ("//b.test", "https://b.test/"),
        (" HTTP://user:p@ss@B.test:/x", "http://b.test/x"),
        ("http://b.test#@a.test", "http://b.test/"),
        ("http://b.test?@a.test", "http://b.test/?@a.test"),
    ],
)
def test_location_is_resolved(location, expected):
    assert follow(BASE, location) == parse_url(expected)


@pytest.mark.parametrize(
    "location",
    [
        "/\\b.test",
        "\\\\b.test",
        "///b.test",
        "/\t/b.test",
        "https:b.test",
        "https:/b.test",
        "http://a.test\\@b.test",
        "ftp://b.test",
    ],
)
def test_location_that_clients_read_differently_is_malformed(location):
    with pytest.raises(Malformed):
        follow(BASE, location)


@given(
    st.lists(
        st.sampled_from(["http:", "//", "/", "\\", "@", "a", "b", ".", ":", "1", "#", "?", " ", "[", "]", "::"])
    ).map("".join)
)
def test_no_crash_and_the_host_agrees_with_another_parser(location):
    with contextlib.suppress(Malformed):
        host = follow(BASE, location).host
        with contextlib.suppress(ValueError):
            assert host == parse_host(urlsplit(location.strip()).hostname or "a.test")
