import posixpath
from fnmatch import fnmatchcase
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsh_egress.policy.paths import possibly_within, surely_within

PATHS = st.lists(
    st.sampled_from(["/", "/", "acme", "admin", "..", ".", "%2e", "%2f", "%252e", ";", "\\", "%61", "%"]), max_size=12
).map(lambda parts: "/" + "".join(parts))


@pytest.mark.parametrize(
    "path",
    [
        "/acme/../admin",
        "/acme/%2e%2e/admin",
        "/acme/..;/admin",
        "/acme/..%2fadmin",
        "/acme\\..\\admin",
        "/acme/%252e%252e/admin",
        "/acme//../admin",
        "//admin",
        "/%61dmin/x",
        "/ADMIN/",
        "/admin;x",
        "/admin%00",
        "/./admin",
    ],
)
def test_no_spelling_slips_past_a_rule(path):
    assert not surely_within(path, ["/acme/**"])
    assert possibly_within(path, ["/admin/**"])


@pytest.mark.parametrize(
    ("pattern", "path", "matches"),
    [
        ("/acme/**", "/acme", True),
        ("/acme/**", "/acme/a//b;v=1/@x%2fy", True),
        ("/acme/**", "/acmecorp", False),
        ("/*.git/info", "/a.git/info", True),
        ("/*.git/info", "/a/b.git/info", False),
        ("/**/*.md", "/a/b/c.md", True),
        ("/a b/[x]", "/a%20b/[x]", True),
    ],
)
def test_patterns(pattern, path, matches):
    assert surely_within(path, [pattern]) is possibly_within(path, [pattern]) is matches


@given(PATHS)
def test_verdict_holds_for_what_a_file_server_would_open(path):
    first = posixpath.normpath("/" + unquote(path).lstrip("/")).split("/")[1]
    assert first == "acme" or not surely_within(path, ["/acme/**"])
    assert first != "admin" or possibly_within(path, ["/admin/**"])


def by_definition(parts, segments):
    if not parts:
        return not segments
    if parts[0] == "**":
        return any(by_definition(parts[1:], segments[skipped:]) for skipped in range(len(segments) + 1))
    return bool(segments) and fnmatchcase(segments[0], parts[0]) and by_definition(parts[1:], segments[1:])


@settings(max_examples=2000)
@given(
    st.lists(st.sampled_from(["a", "ab", "*", "**", "a*", "*b", "a*b*a", "?b"]), min_size=1, max_size=4),
    st.lists(st.sampled_from(["a", "b", "ab", "aba", "abba"]), min_size=1, max_size=5),
    st.sampled_from([[], [""]]),
)
def test_pattern_matches_as_it_is_defined(parts, segments, end):
    path, pattern = ("/".join(["", *one]) for one in (segments + end, parts))
    assert surely_within(path, [pattern]) == by_definition(parts, segments + end)
