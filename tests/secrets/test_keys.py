import base64

import pytest
from cryptography.hazmat.primitives import serialization as s
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from dsh_egress.secrets.key_lines import private_lines
from dsh_egress.secrets.secret import Secret
from dsh_egress.secrets.tripwire import Tripwire

MAKERS = {
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "ecdsa": lambda: ec.generate_private_key(ec.SECP256R1()),
    "rsa": lambda: rsa.generate_private_key(65537, 2048),
}
FORMS = [
    (kind, form, encryption)
    for kind in MAKERS
    for form in (s.PrivateFormat.OpenSSH, s.PrivateFormat.PKCS8, s.PrivateFormat.TraditionalOpenSSL)
    for encryption in (s.NoEncryption(), s.BestAvailableEncryption(b"phrase"))
    if (kind, form) != ("ed25519", s.PrivateFormat.TraditionalOpenSSL)
]


@pytest.mark.parametrize(("kind", "form", "encryption"), FORMS)
def test_key_trips_but_its_public_half_and_another_key_do_not(kind, form, encryption):
    key = MAKERS[kind]()
    pem = key.private_bytes(s.Encoding.PEM, form, encryption)
    tripwire = Tripwire(Secret(line, "key") for line in private_lines(pem.replace(b"\n", b"\r\n")))
    numbered = b"".join(b"%6d\t%s\n" % pair for pair in enumerate(pem.splitlines()))
    assert all(tripwire.secret_in(text) for text in (pem, numbered, base64.encodebytes(pem)))
    harmless = [
        key.public_key().public_bytes(s.Encoding.OpenSSH, s.PublicFormat.OpenSSH),
        key.public_key().public_bytes(s.Encoding.PEM, s.PublicFormat.SubjectPublicKeyInfo),
        MAKERS[kind]().private_bytes(s.Encoding.PEM, form, encryption),
    ]
    assert [tripwire.secret_in(text) for text in harmless] == [None] * 3


@pytest.mark.parametrize("form", [s.PrivateFormat.OpenSSH, s.PrivateFormat.PKCS8])
def test_lines_that_are_left_hold_next_to_nothing_of_the_private_numbers(form):
    key = MAKERS["rsa"]()
    pem = key.private_bytes(s.Encoding.PEM, form, s.NoEncryption())
    for line in private_lines(pem):
        pem = pem.replace(line, b"A" * len(line))
    left = base64.b64decode(b"".join(pem.splitlines()[1:-1]))
    numbers = key.private_numbers()
    private = b"".join(number.to_bytes(256).lstrip(b"\0") for number in (numbers.d, numbers.p, numbers.q))
    assert not any(private[at : at + 6] in left for at in range(len(private) - 6))
