"""Looks for secrets in a request's head. Its own service may get one where a login belongs, and nowhere else."""

from dsh_egress.model.url import Url
from dsh_egress.secrets.placeholders import Fields
from dsh_egress.secrets.secret import SIGNED_URL_PARAMETERS, Secret, is_authentication_header
from dsh_egress.secrets.tripwire import Exempt, Tripwire


def secret_in_head(
    tripwire: Tripwire, url: Url, method: bytes, fields: Fields, exempt: Exempt
) -> tuple[Secret, str] | None:
    """A secret that may not go, and the name of the place where it stands."""
    host, target = url.host.text.encode(), url.target.encode()
    if not tripwire.secret_in(b" ".join([method, host, target, *map(b": ".join, fields)])):
        return None
    if secret := tripwire.secret_in(host):
        return secret, "host name"

    def exempt_as_a_login(secret: Secret) -> bool:
        return secret.belongs_to(url) or exempt(secret)

    path, _, query = target.partition(b"?")
    pairs = query.split(b"&")
    signing = [pair for pair in pairs if pair.partition(b"=")[0].lower() in SIGNED_URL_PARAMETERS]
    logins = [field for field in fields if is_authentication_header(field[0])]
    places = [
        ("URL", [method, path, *(pair for pair in pairs if pair not in signing)], exempt),
        ("URL", signing, exempt_as_a_login),
        ("request's header", [b": ".join(field) for field in fields if field not in logins], exempt),
        ("request's header", [b": ".join(field) for field in logins], exempt_as_a_login),
    ]
    for place, parts, is_exempt in places:
        if secret := tripwire.secret_in(b" ".join(parts), is_exempt):
            return secret, place
    return None
