import pytest

from dsh_egress.sandbox.recognise import with_web_port


@pytest.mark.parametrize(
    ("command", "port"),
    [
        ("dsh web", 3080),
        ("/opt/bin/dsh --profile web --port 8080", 8080),
        ("npx -y @deepseek-ai/dsh@latest --profile=web --port=81", 81),
        ("env A=/dsh dsh web", 3080),
        ("dsh --profile headless web", None),
        ("dsh web --help", None),
        ("echo dsh web", None),
    ],
)
def test_web_port(command, port):
    assert with_web_port(command.split()) == (command.split(), port)


@pytest.mark.parametrize(
    "command", ["npx -p @deepseek-ai/dsh dsh web", "npm exec @deepseek-ai/dsh -- web", "pnpm -C /src/dsh exec dsh web"]
)
def test_dsh_web_is_known_behind_a_launchers_own_options(command):
    assert with_web_port(command.split()) == (command.split(), 3080)
