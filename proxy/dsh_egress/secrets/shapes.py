"""Well-known kinds of token, known by their shape alone.

Only formats with a distinctive prefix are here. Left out are those that are often public by design or common
as fixtures: AWS key ids, Google's AIza keys, Stripe's test keys, JWTs and PEM blocks.
"""

import re
from dataclasses import dataclass
from functools import cache

from dsh_egress.secrets.services import GITHUB, HUGGING_FACE, cargo_registry, python_index

_B62, _URL, _HEX = "[A-Za-z0-9]", "[A-Za-z0-9_-]", "[0-9a-f]"
_MADE_UP = re.compile(rb"example|xxxx|0000000|123456|abcdef|your", re.IGNORECASE)
_FEWEST_DISTINCT = 10
NPM = "npm-token"


@dataclass(frozen=True)
class Shape:
    name: str
    """What `allow --secret` calls it."""
    title: str
    prefixes: tuple[str, ...]
    rest: str
    hosts: tuple[str, ...]


SHAPES = (
    Shape("github-token", "a GitHub token", ("ghp_", "gho_", "ghu_", "ghs_"), f"{_B62}{{36}}", GITHUB),
    Shape("github-token", "a GitHub token", ("ghr_",), f"{_B62}{{36,76}}", GITHUB),
    Shape("github-token", "a GitHub token", ("github_pat_",), f"{_B62}{{22}}_{_B62}{{59}}", GITHUB),
    Shape("gitlab-token", "a GitLab token", ("glpat-", "gldt-", "glrt-"), f"{_URL}{{20,300}}", ("**.gitlab.com",)),
    Shape(NPM, "an npm token", ("npm_",), f"{_B62}{{36}}", ()),  # its service is the installed npm's default
    Shape("pypi-token", "a PyPI token", ("pypi-AgE",), f"{_URL}{{50,400}}", (python_index("pypi"),)),
    Shape("cargo-token", "a cargo token", ("cio",), f"{_B62}{{32}}", (cargo_registry(),)),
    Shape(
        "docker-token",
        "a Docker token",
        ("dckr_pat_", "dckr_oat_"),
        f"{_URL}{{27,32}}",
        ("**.docker.io", "**.docker.com"),
    ),
    Shape("huggingface-token", "a Hugging Face token", ("hf_",), "[A-Za-z]{34}", HUGGING_FACE),
    Shape(
        "anthropic-key",
        "an Anthropic key",
        ("sk-ant-",),
        f"[a-z]{{3,5}}[0-9]{{2}}-{_URL}{{80,120}}",
        ("**.anthropic.com",),
    ),
    Shape(
        "openai-key", "an OpenAI key", ("sk-proj-", "sk-svcacct-", "sk-admin-"), f"{_URL}{{48,200}}", ("**.openai.com",)
    ),
    Shape("openrouter-key", "an OpenRouter key", ("sk-or-v1-",), f"{_HEX}{{64}}", ("openrouter.ai",)),
    Shape("groq-key", "a Groq key", ("gsk_",), f"{_B62}{{52}}", ("api.groq.com",)),
    Shape("xai-key", "an xAI key", ("xai-",), f"{_B62}{{80}}", ("api.x.ai",)),
    Shape("perplexity-key", "a Perplexity key", ("pplx-",), f"{_B62}{{48}}", ("api.perplexity.ai",)),
    Shape("stripe-key", "a Stripe key", ("sk_live_", "rk_live_"), f"{_B62}{{24,247}}", ("**.stripe.com",)),
    Shape(
        "slack-token",
        "a Slack token",
        ("xoxb-", "xoxp-"),
        f"(?:[0-9]{{9,14}}-){{2,3}}{_B62}{{24,34}}",
        ("**.slack.com",),
    ),
    Shape(
        "digitalocean-token", "a DigitalOcean token", ("dop_v1_", "doo_v1_"), f"{_HEX}{{64}}", ("**.digitalocean.com",)
    ),
    Shape("shopify-token", "a Shopify token", ("shpat_",), f"{_HEX}{{32}}", ("**.myshopify.com",)),
    Shape("linear-key", "a Linear key", ("lin_api_",), f"{_B62}{{40}}", ("api.linear.app",)),
    Shape(
        "tailscale-key", "a Tailscale key", ("tskey-api-",), f"{_B62}{{10,20}}-{_B62}{{25,50}}", ("**.tailscale.com",)
    ),
)
BY_PREFIX = {prefix: shape for shape in SHAPES for prefix in shape.prefixes}


@cache
def pattern_of(prefix: str) -> re.Pattern[bytes]:
    return re.compile((re.escape(prefix) + BY_PREFIX[prefix].rest).encode())


def looks_issued(token: bytes) -> bool:
    """Documentation and tests spell their tokens out of the alphabet, or of a few characters."""
    return len(set(token[-20:])) >= _FEWEST_DISTINCT and _MADE_UP.search(token) is None


def shape_of(value: str) -> Shape | None:
    for prefix, shape in BY_PREFIX.items():
        if value.startswith(prefix) and pattern_of(prefix).fullmatch(value.encode(errors="replace")):
            return shape
    return None
