"""mitmproxy's options. We refuse to run with one that asks for a check to be switched off."""

from mitmproxy import addonmanager, ctx
from mitmproxy.proxy import mode_specs

_UNSAFE_IF_SET = {
    "ssl_insecure": "add a company's root with DSH_EGRESS_TRUST",
    "ignore_hosts": "use a rule with `inspect: false`",
    "allow_hosts": "use a rule with `inspect: false`",
    "tcp_hosts": "use a rule with `inspect: false`",
    "udp_hosts": "UDP is never relayed",
    "stream_large_bodies": "responses stream anyway, and a request must be read to be checked",
}
_READ_RESPONSES = ("intercept", "modify_body", "body_size_limit")


def objection() -> str:
    options = ctx.options
    for name, advice in _UNSAFE_IF_SET.items():
        if getattr(options, name, None):
            return f"mitmproxy's option {name} would switch a check off: {advice}"
    if not getattr(options, "validate_inbound_headers", True):
        return "mitmproxy's option validate_inbound_headers must stay on"
    if not all(isinstance(mode_specs.ProxyMode.parse(mode), mode_specs.RegularMode) for mode in options.mode):
        return "only mitmproxy's regular mode is supported; for a parent, set DSH_EGRESS_PARENT_PROXY"
    return ""


def buffers_responses() -> bool:
    """Whether the user may want to edit a response's body, which mitmproxy allows only if it holds all of it."""
    if any(getattr(ctx.options, name, None) for name in _READ_RESPONSES):
        return True
    scripts = addonmanager.traverse([ctx.master.addons.get("scriptloader")])
    return any(callable(getattr(script, "response", None)) for script in scripts)
