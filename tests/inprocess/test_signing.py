"""A policy from a URL counts only if a trusted key signed it, and never goes backwards."""

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from dsh_egress.config import signing
from dsh_egress.messages import UserError


@pytest.fixture
def publisher(world, origin):
    def key(name):
        made = ec.generate_private_key(ec.SECP256R1())
        public = made.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
        world.write(f"{name}.pub", public.decode())
        private = made.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        return world.write(name, private.decode())

    keys = {name: key(name) for name in ("ours", "strangers")}

    def publish(revision, rules, signer="ours"):
        data = f"version: 1\nrevision: {revision}\nexpires: 2999-01-01\n{rules}\n".encode()
        origin.routes["/p.yaml"] = lambda handler: handler.reply(data)
        origin.routes["/p.yaml.sig"] = lambda handler: handler.reply(signing.sign(data, keys[signer]))

    publish.flags = {"policy": [f"https://127.0.0.1:{origin.port}/p.yaml"], "policy_key": [world.home / "ours.pub"]}
    return publish


def test_policy_signed_by_a_stranger_starts_nothing(world, publisher):
    publisher(1, "", signer="strangers")
    with pytest.raises(UserError, match="signature does not match"):
        world.startup(**publisher.flags)


@pytest.mark.parametrize(
    ("revision", "signer", "status"), [(3, "ours", 200), (3, "strangers", 451), (1, "ours", 451), (2, "ours", 451)]
)
def test_only_a_later_signed_revision_replaces_the_stored_one(world, publisher, revision, signer, status):
    publisher(2, "deny: [bad.test]")
    world.startup(**publisher.flags)
    publisher(revision, "", signer)
    assert world.start(**publisher.flags).get("https://bad.test/").status == status
