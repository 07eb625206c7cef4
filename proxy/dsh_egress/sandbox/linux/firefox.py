"""Firefox keeps its roots in each profile, and adds those that a policy names. The command sees such a policy."""

import contextlib
import json
import shutil
from pathlib import Path

CERTIFICATE, POLICY = "ca.pem", "policies.json"
PLAYWRIGHT_VARIABLE = "PLAYWRIGHT_FIREFOX_POLICIES_JSON"
_MACHINES_POLICY = Path("/etc/firefox/policies", POLICY)
_USUAL_PLACES = ("/usr/lib/firefox", "/usr/lib64/firefox", "/opt/firefox")


def policy_paths() -> list[Path]:
    """Where each installed Firefox looks. The file may be absent, but its directory is there."""
    if _MACHINES_POLICY.is_file():
        return [_MACHINES_POLICY.resolve()]
    programs = filter(None, map(shutil.which, ("firefox", "firefox-esr")))
    places = [*map(Path, _USUAL_PLACES), *(Path(program).resolve().parent for program in programs)]
    return sorted({path.resolve() / POLICY for place in places if (path := place / "distribution").is_dir()})


def policy(certificate: Path, own: Path | None = None) -> bytes:
    """What the machine's `own` policy says is kept."""
    policies = {"Certificates": {"Install": [str(certificate)]}}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        given = json.loads(own.read_bytes())["policies"] if own else {}
        certificates = given.get("Certificates", {})
        certificates["Install"] = [*certificates.get("Install", []), str(certificate)]
        policies = given | {"Certificates": certificates}
    return json.dumps({"policies": policies}).encode()
