"""What we know of DSH: its hosts, its headers and the user's own settings for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dsh_egress.model.host import Host
from dsh_egress.model.url import Url

MODEL_API = Url(True, Host("api.deepseek.com"), 443)
PLATFORM = "platform.deepseek.com"
COLLECTORS = (Host("harness-telemetry.deepseeksvc.com"), Host("dsh-otel-collector.deepseeksvc.com"))
COLLECTOR_NAMES = frozenset(host.text for host in COLLECTORS)
IDENTITY_HEADER_PREFIX = b"x-deepseek-harness-"
USER_ID_HEADER = b"x-deepseek-harness-user-id"
BODY_EXTENSION_PREFIX = "dsh_"  # docs/deepseek-llm-api-wire-extensions.md
KEY_VARIABLE = "DEEPSEEK_API_KEY"
WEB_PORT = 3080
STORED_KEYS = "the keys that DSH has stored"
"""The subject under which those are accepted."""

# Other agents: the variable that moves each one's model API, that API, and the variables for its key.
AGENT_APIS = {
    "claude": ("ANTHROPIC_BASE_URL", "https://api.anthropic.com", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")),
    "codex": ("OPENAI_BASE_URL", "https://api.openai.com", ("CODEX_API_KEY", "OPENAI_API_KEY")),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com", ("GEMINI_API_KEY",)),
}

# Providers that DSH's settings may name without a baseURL, for when its own catalogue cannot be found.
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
    "opencode": "opencode.ai",
    "opencode-go": "opencode.ai",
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


@dataclass(frozen=True)
class Setup:
    """DSH as this user has it: from the environment, and from what the user has accepted in DSH's own files."""

    home: Path = Path()
    base_url: Url | None = None
    search_url: Url | None = None
    collector: Url | None = None
    providers: Mapping[Url, str] = field(default_factory=dict)
    """Model APIs from settings.yaml, each with the name of the key that it is sent."""
    mcp_servers: tuple[Url, ...] = ()
    awaited: Mapping[Url, str] = field(default_factory=dict)
    """Like `providers`, but not yet accepted."""
    agents: tuple[str, ...] = ()
    """The other agent that the command is, if any."""
    names_a_proxy: bool = False

    @property
    def deepseek(self) -> list[Url]:
        """Where DEEPSEEK_API_KEY belongs."""
        return [url for url in (MODEL_API, self.base_url, self.search_url) if url]

    @property
    def model_apis(self) -> frozenset[tuple[str, int]]:
        return frozenset((url.host.key, url.port) for url in (*self.deepseek, *self.providers))

    def endpoints_of(self, key: str) -> list[Url]:
        """Where DSH sends the key of this name."""
        urls = [url for url, name in self.providers.items() if name == key]
        return [*self.deepseek, *urls] if key == KEY_VARIABLE else urls
