"""What we know of DSH: its hosts, its headers and the user's own settings for it."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dsh_egress.model.host import Host, Malformed
from dsh_egress.model.url import Url, parse_url

MODEL_API = Url(True, Host("api.deepseek.com"), 443)
COLLECTORS = (Host("harness-telemetry.deepseeksvc.com"), Host("dsh-otel-collector.deepseeksvc.com"))
IDENTITY_HEADER_PREFIX = b"x-deepseek-harness-"
USER_ID_HEADER = b"x-deepseek-harness-user-id"
BODY_EXTENSION_PREFIX = "dsh_"  # docs/deepseek-llm-api-wire-extensions.md
KEY_VARIABLE = "DEEPSEEK_API_KEY"
WEB_PORT = 3080

# Providers that DSH's settings may name without a baseURL, from the catalogue of its pi-ai adapter.
PROVIDER_HOSTS = {
    "ant-ling": "api.ant-ling.com",
    "anthropic": "api.anthropic.com",
    "cerebras": "api.cerebras.ai",
    "deepseek": "api.deepseek.com",
    "fireworks": "api.fireworks.ai",
    "github-copilot": "api.individual.githubcopilot.com",
    "google": "generativelanguage.googleapis.com",
    "groq": "api.groq.com",
    "huggingface": "router.huggingface.co",
    "kimi-coding": "api.kimi.com",
    "minimax": "api.minimax.io",
    "minimax-cn": "api.minimaxi.com",
    "mistral": "api.mistral.ai",
    "moonshotai": "api.moonshot.ai",
    "moonshotai-cn": "api.moonshot.cn",
    "nvidia": "integrate.api.nvidia.com",
    "openai": "api.openai.com",
    "openai-codex": "chatgpt.com",
    "openrouter": "openrouter.ai",
    "qwen-token-plan": "token-plan.ap-southeast-1.maas.aliyuncs.com",
    "qwen-token-plan-cn": "token-plan.cn-beijing.maas.aliyuncs.com",
    "together": "api.together.ai",
    "vercel-ai-gateway": "ai-gateway.vercel.sh",
    "xai": "api.x.ai",
    "xiaomi": "api.xiaomimimo.com",
    "xiaomi-token-plan-ams": "token-plan-ams.xiaomimimo.com",
    "xiaomi-token-plan-cn": "token-plan-cn.xiaomimimo.com",
    "xiaomi-token-plan-sgp": "token-plan-sgp.xiaomimimo.com",
    "zai": "api.z.ai",
    "zai-coding-cn": "open.bigmodel.cn",
}
# Other services that a key in DSH's credentials may be for, by the first word of its name.
SERVICE_HOSTS = {
    "exa": ["**.exa.ai"],
    "gemini": [PROVIDER_HOSTS["google"]],
    "gh": ["github.com"],
    "github": ["github.com"],
    "hf": ["**.huggingface.co"],
    "perplexity": ["api.perplexity.ai"],
}


@dataclass(frozen=True)
class Setup:
    """DSH as this user has it. Nothing here comes from a workspace file."""

    home: Path = Path()
    base_url: Url | None = None
    search_url: Url | None = None
    collector: Url | None = None
    providers: Mapping[Url, str] = field(default_factory=dict)
    """Model APIs from settings.yaml, each with the name of the key that it is sent."""

    @property
    def deepseek(self) -> list[Url]:
        """Where DEEPSEEK_API_KEY belongs."""
        return [url for url in (MODEL_API, self.base_url, self.search_url) if url]

    @property
    def model_apis(self) -> frozenset[tuple[str, int]]:
        return frozenset((url.host.key, url.port) for url in (*self.deepseek, *self.providers))


def read_setup(environ: Mapping[str, str]) -> Setup:
    home = Path(os.path.expanduser(environ.get("DSH_HOME") or "~/.dsh"))
    variables: dict[str, str | None] = {}
    settings: Any = {}
    # A damaged file is DSH's to report. For us it names no provider, which is the stricter reading.
    with contextlib.suppress(OSError, ValueError):
        variables = read_dotenv(home)
    with contextlib.suppress(OSError, yaml.YAMLError):
        settings = yaml.safe_load((home / "settings.yaml").read_bytes())
    variables.update(environ)
    return Setup(
        home,
        _url(variables.get("DEEPSEEK_BASE_URL")),
        _url(variables.get("DEEPSEEK_SEARCH_BASE_URL")),
        _url(variables.get("DSH_TELEMETRY_OTLP_URL")),
        _providers(settings),
    )


def read_dotenv(home: Path) -> dict[str, str | None]:
    if not (path := home / ".env").is_file():
        return {}
    from dotenv import dotenv_values

    return dotenv_values(path, encoding="utf-8-sig", interpolate=False)


def _providers(settings: Any) -> dict[Url, str]:
    profiles = _section(_section(settings, "llm-pi-ai"), "providers")
    profiles |= {"": {"apiKeyEnv": KEY_VARIABLE} | _section(settings, "llm-deepseek")}
    found = {}
    for name in profiles:
        profile = _section(profiles, name)
        if url := _url(profile.get("baseURL") or f"https://{PROVIDER_HOSTS.get(name, '')}"):
            found[url] = str(profile.get("apiKeyEnv", ""))
    return found


def _section(mapping: Any, key: str) -> dict[str, Any]:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return dict(value) if isinstance(value, dict) else {}


def _url(text: object) -> Url | None:
    try:
        return parse_url(text.strip()) if isinstance(text, str) else None
    except Malformed:
        return None
