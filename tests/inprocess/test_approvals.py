"""What one answer covers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dsh_egress.model import limits
from tests.e2e.lab.client import eventually
from tests.e2e.lab.network import PRIVATE


@pytest.fixture
def proxy(world):
    async def someone_is_there():
        return True

    running = world.start("")
    running.approvals = running.proxy.guard.approvals
    running.approvals.can_ask = someone_is_there
    return running


def allow_once(proxy):
    async def answer():
        proxy.approvals.close_settled()
        assert list(proxy.approvals.questions.values()) == [question]
        proxy.approvals.allow_once(question)

    [question] = eventually(lambda: list(proxy.approvals.questions.values()))
    proxy.call(answer())
    return question


def test_send_to_a_private_host_takes_two_answers_and_each_question_stays(proxy, world):
    world.names.zone["nas.test"] = [PRIVATE]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(proxy.post, "http://nas.test/x", b"hi")
        assert ["upload" in allow_once(proxy).action for _ in range(2)] == [True, False]
        assert reply.result().status == 200


@pytest.mark.parametrize("path", ["git-receive-pack", "git-receive-pac%6b", "info/lfs/../../git-receive-pack"])
def test_once_ends_with_the_push_however_it_is_spelt(proxy, monkeypatch, path):
    monkeypatch.setattr(limits, "QUESTION_SECONDS", 0)
    proxy.get("http://git.test/a.git/info/refs?service=git-receive-pack")
    allow_once(proxy)
    assert [proxy.post(f"http://git.test/a.git/{path}", b"a pack").status for _ in range(2)][1] == 451


def test_question_counts_what_it_cannot_show(proxy, monkeypatch):
    monkeypatch.setattr(limits, "QUESTION_SECONDS", 0)
    proxy.post(f"http://a.test/?{'x' * 5000}", b"", {"X-A": "y" * 3000})
    assert allow_once(proxy).detail.endswith("x... and 4,802 more characters, with 3 kB of headers")
