import base64
import json
import random
import string
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.model.url import parse_url
from dsh_egress.secrets.tripwire import Tripwire
from tests.secrets.test_tripwire import CUTS, streamed

TRIPWIRE = Tripwire([], shapes=True)
LAYERS = {
    "base64": base64.b64encode,
    "wrapped base64": base64.encodebytes,
    "URL base64": base64.urlsafe_b64encode,
    "hex": lambda data: data.hex().encode(),
}
ESCAPES = [
    lambda data: data,
    lambda data: quote(data, safe="").encode(),
    lambda data: json.dumps(data.decode()).encode(),
]


def token(prefix, size, seed=1):
    return (prefix + "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=size))).encode()


@pytest.mark.parametrize(
    ("text", "home"),
    [
        (token("ghp_", 36), "api.github.com"),
        (token("glpat-", 20), "gitlab.com"),
        (token("sk-ant-api03-", 95), "api.anthropic.com"),
        (token("sk-proj-", 120), "api.openai.com"),
        (token("sk_live_", 99), "api.stripe.com"),
        (token("xoxb-8472910384-5829104738291-", 24), "slack.com"),
    ],
)
def test_token_is_known_by_its_shape_with_its_own_service(text, home):
    secret = TRIPWIRE.secret_in(b'{"a": "first\\n%s\\nlast"}' % text)
    assert secret.value == text
    assert secret.belongs_to(parse_url(f"https://{home}/"))
    assert not secret.belongs_to(parse_url("https://elsewhere.test/"))


@given(
    st.integers(0, 1000),
    st.integers(0, 80),
    st.sampled_from([(), *((name,) for name in LAYERS), *((a, b) for a in ("base64", "hex") for b in LAYERS)]),
    st.sampled_from(ESCAPES),
)
def test_token_is_found_through_nested_encodings(seed, padding, layers, escape):
    data = b"x" * padding + b" " + token("github_pat_", 22, seed) + token("_", 59, seed) + b" more"
    for name in layers:
        data = LAYERS[name](data)
    assert TRIPWIRE.secret_in(escape(data)).name == "github-token"


@given(CUTS)
def test_streamed_token_is_cut_within_its_prefix(cuts):
    sent, cut = streamed(TRIPWIRE, b"token: " + token("ghp_", 36) + b"\n", cuts)
    assert cut
    assert b"token: ghp".startswith(sent)


@pytest.mark.parametrize(
    "text",
    [
        b"ghp_" + b"x" * 36,
        b"ghp_abcdefghijklmnopqrstuvwxyz0123456789",
        b"npm_config_registry npm_package_version hf_hub_download",
        token("ghp_", 37),
        token("aghp_", 36),
        b"AKIAIOSFODNN7EXAMPLE sk_test_" + token("", 24),
    ],
)
def test_examples_and_near_misses_pass(text):
    assert TRIPWIRE.secret_in(text) is None
