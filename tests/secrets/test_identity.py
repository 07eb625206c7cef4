import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dsh_egress.model.host import Malformed
from dsh_egress.secrets.extensions import strip_extensions

TEXT = st.text(st.characters(), max_size=8) | st.sampled_from(["dsh_x", "\\ud", "\ud83d", '"'])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)


@given(st.dictionaries(TEXT | TEXT.map("dsh_".__add__), VALUES, max_size=5), st.sampled_from([None, 1]))
def test_only_top_level_extensions_go_and_values_keep_their_bytes(document, indent):
    members = {json.dumps(key): json.dumps(value, indent=indent) for key, value in document.items()}
    body = "{ " + " , ".join(f"{key} : {value}" for key, value in members.items()) + " }"
    stripped, names = strip_extensions(body.encode())
    assert json.loads(stripped) == {key: value for key, value in json.loads(body).items() if not key.startswith("dsh_")}
    assert all(value.encode() in stripped for key, value in members.items() if not key.startswith('"dsh_'))
    assert len(names) == sum(key.startswith('"dsh_') for key in members)


@example(rb'"\ud"')
@given(
    st.lists(st.sampled_from([*'{}[]":,\\ 1', '"dsh_a"', '"b"', "\\ud", "null", "\xff"])).map(
        lambda parts: "".join(parts).encode("latin-1")
    )
)
def test_whatever_is_forwarded_holds_no_extension(body):
    try:
        document = json.loads(strip_extensions(body)[0].decode("latin-1"))
    except Malformed:
        return
    assert not isinstance(document, dict) or not any(key.startswith("dsh_") for key in document)


@pytest.mark.parametrize("body", [b'{"dsh_a":1,"dsh_a":2}', rb'{"dsh\u005fa":1}'])
def test_repeated_or_escaped_name_is_removed(body):
    assert strip_extensions(body) == (b"{}", ["dsh_a"])
