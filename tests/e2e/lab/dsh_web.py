"""Real `dsh web` under `run`, driven through its own API."""

import json
import subprocess
import urllib.request

from tests.e2e.lab.machine import free_port


class DshWeb:
    def __init__(self, account, *flags, env=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        argv = [*account.program, "run", *flags, "--", "dsh", "web", "--no-open", "--port", port]
        self.process = account.spawn(*argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert any(self.url in line for line in self.process.stdout), self.process.stderr.read()

    def call(self, method, **payload):
        body = json.dumps({"type": "client-request", "rpcId": "1", "method": method, "payload": payload}).encode()
        request = urllib.request.Request(f"{self.url}/api/{method}", body, {"Content-Type": "application/json"})
        result = json.load(urllib.request.urlopen(request, timeout=60))["result"]
        assert result["ok"], result
        return result["value"]

    def prompt(self, directory, text):
        session = self.call("session.create", cwd=str(directory))["sessionId"]
        self.call("session.prompt", sessionId=session, mode="queue", content=[{"type": "text", "text": text}])

    def stop(self):
        """Returns what `run` said."""
        self.process.terminate()
        return self.process.communicate(timeout=60)[1]
