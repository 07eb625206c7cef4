"""No published revision, however bad, keeps the next from arriving."""

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dsh_egress.config import signing, sources
from dsh_egress.net.parent import Parent


@pytest.fixture
def publish(world, origin):
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    key_file = world.write("signing.key", private.decode())
    world.write("etc/signing.pub", public.decode())

    def publish(revision, rules=""):
        data = f"version: 1\nrevision: {revision}\nexpires: 2099-01-01\n{rules}\n".encode()
        origin.routes["/p.yaml"] = lambda handler: handler.reply(data)
        origin.routes["/p.yaml.sig"] = lambda handler: handler.reply(signing.sign(data, key_file))

    publish.url = f"https://127.0.0.1:{origin.port}/p.yaml"
    return publish


def revisions_in_force(world, publish, bad, **flags):
    found = []
    for revision, rules in enumerate(["", bad, ""], 1):
        publish(revision, rules)
        found.append(world.startup(**flags).sources.policy.base.file.document.revision)
    return found


def point(world, monkeypatch, publish):
    pointer = world.write("etc/policy.yaml", f"version: 1\nsource: {{url: '{publish.url}', keys: [signing.pub]}}")
    monkeypatch.setattr(sources, "ORGANISATION_POLICY", pointer)


def test_revision_with_an_unreadable_root_is_rejected(world, monkeypatch, publish):
    point(world, monkeypatch, publish)
    assert revisions_in_force(world, publish, "network: {roots: [/nowhere.pem]}") == [1, 1, 3]


def test_revision_with_a_dead_parent_is_replaced(world, monkeypatch, publish):
    monkeypatch.setattr(Parent, "carries", lambda *_: True)
    flags = {"policy": [publish.url], "policy_key": [world.home / "etc/signing.pub"]}
    assert revisions_in_force(world, publish, "network: {parent_proxy: 'http://127.0.0.1:1'}", **flags) == [1, 2, 3]


def test_inherited_proxy_that_is_not_permitted_need_not_be_usable(world, monkeypatch, publish):
    point(world, monkeypatch, publish)
    world.setenv("HTTPS_PROXY", "socks5://127.0.0.1:1")
    assert revisions_in_force(world, publish, "") == [1, 2, 3]
