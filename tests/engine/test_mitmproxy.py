import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import mitmproxy
from mitmproxy import options

import dsh_egress

PACKAGE = Path(dsh_egress.__file__).parent
# Each may import only from those after it.
ORDER = [{"cli"}, {"sandbox"}, {"engine"}, {"config"}, {"policy", "secrets", "audit", "net"}, {"model"}]


def test_installed_mitmproxy_cannot_sign_with_the_compromised_key():
    assert version("mitmproxy") == "12.2.3"
    assert not {"emudhra", "emudhra_old"} & options.Options().keys()
    assert [path for path in Path(mitmproxy.__path__[0]).rglob("*.py") if b"emudhra" in path.read_bytes().lower()] == []


def test_server_imports_no_protocol_or_renderer_that_it_does_not_use():
    code = "import sys, dsh_egress.imports as i; i.own_process(); import dsh_egress.engine.server; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"aioquic", "h2", "rich", "h11"} & set(loaded) == {"h11"}


def test_imports_run_one_way_and_only_the_engine_knows_mitmproxy():
    for level, names in enumerate(ORDER):
        forbidden = {f"dsh_egress.{above}" for group in ORDER[:level] for above in group} | (
            {"mitmproxy"} if names != {"engine"} else set()
        )
        for path in (path for name in names for path in (PACKAGE / name).rglob("*.py")):
            assert not forbidden & set(
                re.findall(r"(?m)^\s*(?:from|import) (mitmproxy|dsh_egress\.\w+)", path.read_text())
            ), path
