import hashlib

URL = "https://policy.test/policy.yaml"


class Publisher:
    """A security team's keys and static file server."""

    def __init__(self, account, origin):
        self._account, self.files, self.unchanged, self.asked = account, {}, 0, []
        for name in ("old", "new", "stranger"):
            self._shell(
                f"openssl ecparam -name prime256v1 -genkey -noout -out {name}.key; openssl ec -in {name}.key -pubout -out {name}.pub"
            )
        origin.routes["/policy.yaml*"] = self._serve

    def publish(self, revision, text, key="old", expires="2099-01-01"):
        data = f"version: 1\n{'revision: ' * bool(revision)}{revision}\nexpires: {expires}\n{text}\n".encode()
        self._account.write("work/draft", data)
        signature = self._shell(f"openssl dgst -sha256 -sign {key}.key draft | base64").encode()
        self.files = {"/policy.yaml": data, "/policy.yaml.sig": signature}

    def _shell(self, script):
        return self._account.call("sh", "-ec", script).stdout

    def _serve(self, handler):
        self.asked.append(handler.path)
        body = self.files.get(handler.path)
        tag = f'"{hashlib.sha256(body or b"").hexdigest()}"'
        if body is None:
            handler.reply(status=503)
        elif handler.headers["If-None-Match"] == tag:
            self.unchanged += 1
            handler.start(304)
        else:
            handler.reply(body, headers={"ETag": tag})
