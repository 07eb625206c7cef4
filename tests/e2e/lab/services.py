"""Routes that make the origin a git server or a package registry."""

import base64
import hashlib
import io
import json
import os
import subprocess
import tarfile
import zipfile


def static(body, content_type="application/octet-stream"):
    body = body if isinstance(body, bytes) else body.encode()
    return lambda handler: handler.reply(body, headers={"Content-Type": content_type})


def not_found(handler):
    handler.reply(status=404)


def with_login(route, expected):
    def guarded(handler):
        if handler.headers["Authorization"] == expected:
            route(handler)
        else:
            handler.reply(status=401, headers={"WWW-Authenticate": 'Basic realm="test"'})

    return guarded


def tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def git_http(directory):
    def route(handler):
        path, _, query = handler.path.partition("?")
        env = {"GIT_PROJECT_ROOT": str(directory), "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path, "QUERY_STRING": query}
        env |= {"REQUEST_METHOD": handler.command, "REMOTE_USER": "me", "PATH": os.environ["PATH"]}
        env |= {
            "CONTENT_TYPE": handler.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": handler.headers.get("Content-Encoding", ""),
        }
        env["GIT_PROTOCOL"] = handler.headers.get("Git-Protocol", "")
        output = subprocess.run(["git", "http-backend"], input=handler.seen.body, env=env, capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        handler.reply(body, headers=dict(line.split(": ", 1) for line in head.decode().splitlines()))

    return route


def npm_package(name, host, code="module.exports = 'from npm'", version="1.0.0", **more):
    """Path to body."""
    manifest = {"name": name, "version": version, **more}
    archive = tarball({"package/package.json": json.dumps(manifest), "package/index.js": code})
    path = f"/tarballs/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
    dist = {
        "tarball": f"https://{host}{path}",
        "integrity": "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode(),
    }
    document = {"name": name, "dist-tags": {"latest": version}, "versions": {version: manifest | {"dist": dist}}}
    return {"/" + name.replace("/", "%2f"): json.dumps(document).encode(), path: archive}


def python_package(name, code="print('from the index')"):
    """Path to body."""
    buffer, info, path = io.BytesIO(), f"{name}-1.0.dist-info", f"/files/{name}-1.0-py3-none-any.whl"
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr(f"{name}.py", code)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return {f"/simple/{name}/": f'<!doctype html><a href="{path}">{path[7:]}</a>'.encode(), path: buffer.getvalue()}
