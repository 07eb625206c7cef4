"""DSH uses a key as soon as it has saved it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

MODEL = "https://api.deepseek.com/chat/completions"
KEY = "sk-3f9a1c7e5b2d4860a1b2c3d4e5f6a7b8"


def test_request_that_comes_while_a_new_key_is_being_read_waits_for_it(world, origin, monkeypatch):
    proxy = world.start("", personal=True)
    loader, loaded, has_read = proxy.proxy.guard.secrets, [], threading.Event()
    usual = loader.load

    def slow_load(policy):
        loaded.append(usual(policy))
        has_read.set()
        time.sleep(0.5)
        return loaded[-1]

    monkeypatch.setattr(loader, "load", slow_load)
    world.write(".dsh/.credentials.yaml", f"DEEPSEEK_API_KEY: {KEY}\n")
    with ThreadPoolExecutor(1) as pool:
        reloading = pool.submit(proxy.reload)
        assert has_read.wait(20)
        [placeholder] = loaded[0].by_placeholder
        assert proxy.post(MODEL, b"{}", {"Authorization": f"Bearer {placeholder.decode()}"}).status == 200
        reloading.result()
    assert [seen.headers["Authorization"] for seen in origin.requests] == [f"Bearer {KEY}"]
