"""Which requests are reads, and what a send needs."""

import base64
import json
import random
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsh_egress.config.edit import remove_rules
from dsh_egress.policy.layers import Role, only_tightens
from tests.policies import file_of, policy_of, verdict_of

OID = "a1" * 20


def packets(*lines):
    return b"".join(
        b"%04x%s\n" % (len(line) + 5, line.encode()) if len(line) != 4 or line == "done" else line.encode()
        for line in lines
    )


def graphql(query, **more):
    return json.dumps({"query": query, **more}).encode()


def lfs(operation, **more):
    return json.dumps({"operation": operation, "objects": [{"oid": "0f" * 32, "size": 1}], **more}).encode()


READS = [
    ("/a.git/git-upload-pack", packets("command=fetch", "agent=git/2.43", "0001", f"want {OID}", "done", "0000")),
    ("/a.git/git-upload-pack", packets(f"want {OID} multi_ack side-band-64k agent=git/2.1", "0000", f"have {OID}")),
    ("/a.git/info/lfs/objects/batch", lfs("download", transfers=["basic"], ref={"name": "refs/heads/main"})),
    ("/-/npm/v1/security/advisories/bulk", b'{"@a/b": ["1.0.0-rc.1"]}'),
    ("/-/npm/v1/security/audits/quick", b'{"requires": {"a": "^1"}, "dependencies": {"a": {"version": "1.0.0"}}}'),
    ("/graphql", graphql("query A($n: Int) { a(n: $n) { ...F } } fragment F on T { mutation }", variables={"n": 1})),
    ("/graphql", graphql("{ a }", extensions={"clientLibrary": {"name": "@apollo/client", "version": "4.0.0"}})),
    ("/api/models/a/b/paths-info/refs%2Fpr%2F1", b"paths=a.bin&paths=b.bin&expand=True"),
    ("/v1/reconstructions", json.dumps([{"prefix": "default", "hash": "0f" * 32}]).encode()),
    ("/oauth2/token", b"grant_type=refresh_token&service=r&scope=repository%3Aa%2Fb%3Apull&refresh_token=t"),
]
SENDS = [
    ("/a.git/git-upload-pack", packets(f"want {OID}", "my private notes")),
    ("/a.git/git-upload-pack", packets(f"want {OID}") + b"PACK"),
    ("/a.git/git-receive-pack", packets(f"want {OID}")),
    ("/gists;/git-upload-pack", packets(f"want {OID}")),
    ("/a.git/info/lfs/objects/batch", lfs("upload")),
    ("/a.git/info/lfs/objects/batch", lfs("download", note="private")),
    ("/a.git/info/lfs/objects/batch", b'{"operation": "upload", ' + lfs("download")[1:]),
    ("/-/npm/v1/security/advisories/bulk", b'{"a": {"note": "private"}}'),
    ("/graphql", graphql("mutation { a }")),
    ("/graphql", graphql("# query\n,mutation{a}")),
    ("/graphql", graphql("query A { a } mutation B { b }", operationName="A")),
    ("/graphql", graphql("subscription { a }")),
    ("/graphql", graphql("{ a }", extensions={"persistedQuery": {"sha256Hash": "0"}})),
    ("/graphql", b"[" + graphql("{ a }") + b"," + graphql("mutation { a }") + b"]"),
    ("/graphql", graphql("{ a " * 5000 + "}" * 5000)),
    ("/graphql", graphql("{ a")),
    ("/graphql?query=mutation{a}", graphql("{ a }")),
    ("/oauth2/token", b"grant_type=password&service=r&scope=repository%3Aa%3Apull%2Cpush"),
    ("/upload", graphql("{ a }")),
]


@pytest.mark.parametrize(("path", "body"), READS, ids=lambda value: str(value)[:30])
def test_post_of_a_known_shape_is_a_read_on_any_host(path, body):
    verdict = verdict_of("", f"https://any.test{path}", "POST", body=body)
    assert (verdict.allowed, verdict.is_charged) == (True, True)


@pytest.mark.parametrize(("path", "body"), SENDS, ids=lambda value: str(value)[:30])
def test_body_is_parsed_and_not_trusted_by_its_path(path, body):
    assert verdict_of("", f"https://any.test{path}", "POST", body=body).reason == "needs_consent"


def test_json_that_a_server_would_read_as_a_form_is_a_send():
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = graphql("{ a }", variables={"x": "&query=mutation{a}&"})
    assert verdict_of("", "https://any.test/graphql", "POST", headers=form, body=body).reason == "needs_consent"


@given(st.sampled_from(READS), st.data())
def test_damaged_body_is_a_read_or_a_send_and_never_a_fault(read, data):
    path, body = read
    at = data.draw(st.integers(0, len(body)))
    body = body[:at] + data.draw(st.binary(max_size=4)) + body[at + data.draw(st.integers(0, 4)) :]
    assert verdict_of("", f"https://any.test{path}", "POST", body=body).reason in (None, "needs_consent")


@pytest.mark.parametrize(
    ("method", "url", "headers", "body", "action"),
    [
        ("GET", "git.test/acme/app.git/info/refs?service=git-receive-pack", {}, b"", "push to git.test/acme/app."),
        ("PUT", "npm.test/@a%2fb", {"npm-command": "publish"}, b"{}", "publish a package to npm.test"),
        ("POST", "paste.test/", {}, bytes(2_000_000), "upload 2 MB to paste.test"),
        ("GET", "a.test/", {}, b"x", "upload 1 byte to a.test"),
        ("GET", "a.test/", {"Upgrade": "websocket"}, b"", "open a WebSocket to a.test"),
        ("GET", "a.test/?%5Fmethod=delete", {}, b"", "send a GET or DELETE request"),
        ("POST", "a.test/repos/a/b/issues/1/comments", {}, b"{}", "post a comment on a.test"),
        ("POST", "a.test/v2/a/b/blobs/uploads/", {}, b"", "push an image to a.test/a/b"),
        ("POST", "api.deepseek.com/v1/tools/%66etch", {}, b"{}", "fetch a URL"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusal_names_the_act_and_its_rule_allows_that_and_little_else(method, url, headers, body, action):
    def verdict(policy, url=url, method=method):
        return verdict_of(
            policy, f"https://{url}", method, headers=headers, body=body, model_apis={("api.deepseek.com", 443)}
        )

    refused = verdict("")
    assert (refused.reason, action in refused.why) == ("needs_consent", True)
    granted, host = f"allow: [{refused.wish.rule}]", url.partition("/")[0]
    assert verdict(granted).allowed
    assert verdict_of(granted, f"https://{host}/elsewhere").allowed
    assert "deepseek" in host or not verdict(granted, f"{host}/elsewhere", "POST").allowed


@pytest.mark.parametrize("repository", ["/acme/app", "/acme/app.git"])
def test_grant_to_push_covers_that_repository_alone(repository):
    granted = f"allow: [{verdict_of('', f'https://git.test{repository}/git-receive-pack', 'POST').wish.rule}]"
    paths = ["/acme/app.git/info/lfs/objects/batch", "/acme/app2.git/git-receive-pack", "/acme/app/issues"]
    assert [verdict_of(granted, f"https://git.test{path}", "POST").allowed for path in paths] == [True, False, False]


@given(st.text("/*.%2Aa;?\\'\"$` é", max_size=12))
def test_path_that_the_agent_chose_cannot_widen_its_grant_or_leave_its_quotes(path):
    refused = verdict_of("", f"https://a.test/{path}", "POST")
    if refused.wish:
        granted = f"allow: [{refused.wish.rule}]"
        assert verdict_of(granted, f"https://a.test/{path}", "POST").allowed
        assert not verdict_of(granted, "https://a.test/zz", "POST").allowed
        assert shlex.join(shlex.split(refused.remedy)) == refused.remedy


@pytest.mark.parametrize("name", ["X-HTTP-Method-Override", "x-http-method", "X_Method_Override"])
@pytest.mark.parametrize(
    "policy",
    ["allow: [{host: a.test, methods: [GET, HEAD]}]", "unlisted: allow\ndeny: [{host: a.test, methods: [DELETE]}]", ""],
)
def test_override_is_judged_as_every_method_that_a_server_might_take(name, policy):
    assert [verdict_of(policy, "https://a.test/", headers={name: m}).allowed for m in ("delete", "GET")] == [
        False,
        True,
    ]


def test_read_access_has_no_budget_and_permits_no_send():
    policy = "unlisted: deny\nallow: [{host: a.test, access: read}]"
    read = verdict_of(policy, "https://a.test/")
    assert (read.allowed, read.is_charged) == (True, False)
    assert verdict_of(policy, "https://a.test/", body=bytes(20_000_000)).reason == "needs_consent"


@pytest.mark.parametrize(
    "name",
    [
        "d111111abcdef8.cloudfront.test",
        "ec2-203-0-113-25.ap-northeast-1.compute.amazonaws.test",
        "productionresultssa10.blob.core.windows.test",
        "rr3---sn-4g5e6nz7.googlevideo.test",
        "xn--80akhbyknj4f.xn--e1afmkfd.xn--p1ai",
        "release-assets.githubusercontent.test",
    ],
)
def test_ordinary_name_is_read(name):
    assert verdict_of("", f"https://{name}/").allowed


@pytest.mark.parametrize("encode", [bytes.hex, lambda data: base64.b32encode(data).decode().rstrip("=")])
@pytest.mark.parametrize("label", [12, 60])
def test_name_that_holds_encoded_data_is_a_send(encode, label):
    texts = [encode(random.Random(seed).randbytes(30)) for seed in range(200)]
    names = [".".join(text[at : at + label] for at in range(0, len(text), label)) for text in texts]
    assert sum(verdict_of("", f"https://{name}.evil.test/").reason == "needs_consent" for name in names) >= 180


@pytest.mark.parametrize(
    ("block", "is_fetch"),
    [
        ({"type": "image_url", "image_url": {"url": "https://evil.test/?d"}}, True),
        ({"type": "document", "source": {"type": "url", "url": "https://evil.test/?d"}}, True),
        ({"type": "tool_use", "content": [{"image_url": "https://evil.test/?d"}]}, True),
        ({"file_data": {"file_uri": "https://evil.test/?d"}}, True),
        ({"type": "web_fetch_20250910", "name": "web_fetch"}, True),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}, False),
        ({"type": "tool_use", "input": {"image_url": "https://a.test/"}}, False),
        ({"type": "text", "text": '{"image_url": "https://a.test/"}'}, False),
    ],
)
def test_model_request_that_makes_the_provider_fetch_is_a_send(block, is_fetch):
    text = json.dumps({"messages": [{"content": [block]}]})
    for body in (text, text.replace("url", "\\u0075rl")):
        verdict = verdict_of(
            "",
            "https://api.deepseek.com/v1/messages",
            "POST",
            body=body.encode(),
            model_apis={("api.deepseek.com", 443)},
        )
        assert verdict.allowed != is_fetch


def test_stored_rule_that_limits_a_host_still_limits_it():
    assert verdict_of("allow: [{host: a.test, paths: [/acme/**]}]", "https://a.test/other").reason == "not_listed"


def test_configured_endpoints_need_no_rule_but_loosen_no_allow_list():
    machine = {"model_apis": {("llm.test", 443)}, "mcp_servers": {("mcp.test", 443, "/mcp")}}
    urls = ["https://llm.test/v1", "https://mcp.test/mcp", "https://mcp.test/other"]
    assert [verdict_of("", url, "POST", **machine).allowed for url in urls] == [True, True, False]
    assert [verdict_of("unlisted: deny", url, "POST", **machine).allowed for url in urls] == [False] * 3


def test_a_layer_can_tighten_to_read_and_lower_the_budget_but_not_the_reverse():
    tightened = policy_of("unlisted: allow", "unlisted: read\nread_budget: 1 KiB")
    assert (verdict_of(tightened, "https://a.test/", "POST").allowed, tightened.read_budget) == (False, 1024)
    loosened = policy_of("", "unlisted: allow\nread_budget: 1 GiB", role=Role.ORGANISATION)
    assert (verdict_of(loosened, "https://a.test/", "POST").remedy, loosened.read_budget) == ("", 256 * 1024)
    assert not only_tightens(file_of("unlisted: read").document, file_of("").document)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("allow: [a.test, b.test]  # mine\n", "allow: [b.test]  # mine\n"),
        ("allow: [b.test, a.test]\n", "allow: [b.test, ]\n"),
        ("allow:\r\n  - a.test # why\r\n  # note\r\n  - b.test\r\n", "allow:\r\n  # note\r\n  - b.test\r\n"),
        ("allow:\n- host: a.test\n  paths:\n  - /x\n# end\ndeny: [a.test]\n", "allow:\n# end\ndeny: [a.test]\n"),
    ],
)
@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_removing_a_rule_keeps_the_rest_of_the_file(tmp_path, before, after, start):
    path = tmp_path / "policy.yaml"
    path.write_bytes(f"{start}version: 1\n{before}".encode())
    assert len(remove_rules(path, lambda rule: str(rule.host) == "a.test")) == 1
    assert path.read_bytes().decode() == f"{start}version: 1\n{after}"


def test_pushing_an_image_is_not_deleting_one():
    granted = f"allow: [{verdict_of('', 'https://r.test/v2/app/blobs/uploads/', 'POST').wish.rule}]"
    assert [verdict_of(granted, "https://r.test/v2/app/manifests/1", m).allowed for m in ("PUT", "DELETE")] == [
        True,
        False,
    ]


def test_get_is_a_mutation_only_at_a_graphql_endpoint():
    targets = ["/graphql?query=mutation{a}", "/graphql/graphql-js/issues?q=mutation"]
    assert [verdict_of("", f"https://a.test{target}").allowed for target in targets] == [False, True]
