import pytest

from dsh_egress.config.edit import add_rule
from dsh_egress.messages import UserError
from dsh_egress.policy.rule_text import rule_for


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, 'version: 1\nallow:\n  - "new.test"\n'),
        ("version: 1 # mine", 'version: 1 # mine\nallow:\n  - "new.test"\n'),
        (
            "\ufeffversion: 1\r\nAllow:\r\n- host: a.test # why\r\n  ports:\r\n    - 1\r\n\r\n# next\r\ndeny: []\r\n",
            '\ufeffversion: 1\r\nAllow:\r\n- host: a.test # why\r\n  ports:\r\n    - 1\r\n- "new.test"\r\n\r\n# next\r\ndeny: []\r\n',
        ),
        (
            "version: 1\nallow: # [later]\n  # - a.test\n",
            'version: 1\nallow: # [later]\n  - "new.test"\n  # - a.test\n',
        ),
        ("version: 1\nallow: []\n", 'version: 1\nallow: ["new.test"]\n'),
        ("version: 1\nallow: [a.test] # c\n", 'version: 1\nallow: ["new.test", a.test] # c\n'),
    ],
)
def test_rule_is_added_once_and_the_rest_is_kept(tmp_path, before, after):
    path = tmp_path / "policy.yaml"
    if before:
        path.write_bytes(before.encode())
    assert [add_rule(path, "allow", rule_for("allow", "NEW.test.")) for _ in range(2)] == [True, False]
    assert path.read_bytes().decode() == after


@pytest.mark.parametrize("before", ["version: 1\nalow: []\n", '{"version": 1}'])
def test_file_that_cannot_be_edited_safely_is_left_alone(tmp_path, before):
    path = tmp_path / "policy.yaml"
    path.write_text(before)
    with pytest.raises(UserError):
        add_rule(path, "allow", '"a.test"')
    assert path.read_text() == before


def test_link_into_dotfiles_stays_a_link(tmp_path):
    (tmp_path / "real").write_text("version: 1\n")
    (tmp_path / "policy.yaml").symlink_to("real")
    add_rule(tmp_path / "policy.yaml", "deny", rule_for("deny", "*.a.test"))
    assert (tmp_path / "real").read_text().endswith('- "*.a.test"\n')


@pytest.mark.parametrize("target", ['a.test", private: true, x: "', "a.test\nmode: report", "$(id).test", "a.test]"])
def test_name_cannot_inject_into_the_policy(target):
    with pytest.raises(UserError):
        rule_for("allow", target)
