import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import mitmproxy
from mitmproxy import options

import dsh_egress

PACKAGE = Path(dsh_egress.__file__).parent


def test_installed_mitmproxy_cannot_sign_with_the_compromised_key():
    assert version("mitmproxy") == "12.2.3"
    assert not {"emudhra", "emudhra_old"} & options.Options().keys()
    assert [path for path in Path(mitmproxy.__path__[0]).rglob("*.py") if b"emudhra" in path.read_bytes().lower()] == []


def test_server_imports_no_protocol_or_renderer_that_it_does_not_use():
    code = "import sys, dsh_egress.imports as i; i.own_process(); import dsh_egress.server.serve; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"aioquic", "rich"} & set(loaded) == set()


def test_only_the_mitm_folder_touches_mitmproxys_proxy_core_or_fakes_an_import():
    pattern = r"sys\.modules\[\"|sys\.meta_path|mitmproxy\.proxy\b(?!\.layers  # noqa| import server_hooks)"
    users = {path.parent.name for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())}
    assert users == {"mitm"}


def test_serve_loads_no_package_that_the_security_page_calls_unreached():
    script = "import sys, dsh_egress.server.serve; print(*{'tornado', 'msgpack'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"\n"
