"""Real clients fetch, install, audit and download under the default policy, with no refusal."""

import bz2
import gzip
import hashlib
import io
import json
import subprocess
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.e2e.lab import services
from tests.e2e.lab.machine import TOOLS
from tests.e2e.lab.origin import redirect
from tests.e2e.lab.services import static
from tests.planted import plant, value

CLIENTS = TOOLS / "clients/bin"
JSON = "application/json"
CHROMIUMS_OWN_POSTS = {"update.googleapis.com", "accounts.google.com"}  # sends, which no page needs


@pytest.fixture
def reader(user, origin):
    plant(user.home)
    origin.routes["/*"] = services.not_found
    user.env |= {"npm_config_update_notifier": "false", "GH_NO_UPDATE_NOTIFIER": "1"}
    yield user
    assert {r["host"] for r in user.records() if r["verdict"] != "allow"} <= CHROMIUMS_OWN_POSTS


def posts(origin):
    return {seen.path.rpartition("/")[2] for seen in origin.requests if seen.method == "POST"}


@pytest.mark.parametrize("protocol", [0, 2])
def test_git_with_lfs_and_a_submodule(reader, root, origin, needs, protocol):
    needs("git-lfs")
    digest = hashlib.sha256(b"weights").hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize 7"
    script = f"""set -e; commit() {{ git add .; git -c user.name=a -c user.email=a@b commit -qm one; }}
        git init -q lib.git; cd lib.git; echo lib > file; commit; cd ..; git init -q app.git; cd app.git
        git -c protocol.file.allow=always submodule add -q ../lib.git lib; echo '{pointer}' > big; commit
        for n in $(seq 60); do echo $n > n; commit; git tag v$n; done
        echo 'big filter=lfs' > .gitattributes; git add .gitattributes; git -c user.name=a -c user.email=a@b commit -qm two"""
    subprocess.run(script, shell=True, cwd=root.home, check=True, env=root.env)
    actions = {"download": {"href": f"https://storage.test/{digest}"}}
    batch = json.dumps({"objects": [{"oid": digest, "size": 7, "actions": actions}]})
    origin.routes["/*"] = services.git_http(root.home)
    origin.routes |= {
        "/app.git/info/lfs/objects/batch": static(batch, "application/vnd.git-lfs+json"),
        f"/{digest}": static("weights"),
    }
    clone = f"git -c protocol.version={protocol} clone -q --recurse-submodules https://git.test/app.git"
    out = reader.ok(
        f"{clone} && {clone} --depth 1 shallow && git -C shallow fetch -q --unshallow && cat app/big app/lib/file"
    )
    assert (out, posts(origin)) == ("weightslib\n", {"git-upload-pack", "batch"})


def serve_packages(origin, packages):
    for name, version in packages.items():
        for path, body in services.npm_package(name, "npm.test", version=version).items():
            origin.routes[path] = origin.routes[path.replace("%2f", "%2F")] = static(body, JSON)
    counts = dict.fromkeys(["info", "low", "moderate", "high", "critical"], 0)
    report = json.dumps(
        {"actions": [], "advisories": {}, "muted": [], "metadata": {"vulnerabilities": counts, "totalDependencies": 1}}
    )
    origin.routes["/-/npm/v1/security/advisories/bulk"] = static("{}", JSON)
    origin.routes["/-/npm/v1/security/audits"] = origin.routes["/-/npm/v1/security/audits/quick"] = static(report, JSON)


@pytest.mark.parametrize("tool", ["npm", "pnpm"])
def test_install_and_audit_of_3000_packages_take_under_half_the_budget(reader, origin, needs, tool):
    """The names and versions are those that some large JavaScript frameworks and tools depend on."""
    needs(tool)
    packages = dict(line.split() for line in Path(__file__).with_name("packages.txt").read_text().splitlines())
    assert len(packages) == 3000
    serve_packages(origin, packages)
    reader.write("work/package.json", json.dumps({"dependencies": packages}))
    reader.write("work/.npmrc", "registry=https://npm.test/\nignore-compatibility-db=true")
    reader.ok(f"{tool} install", timeout=170)
    installed = sum(record["charged"] for record in reader.records())
    reader.ok(f"{tool} audit")
    print(tool, "install", installed, "and audit", sum(record["charged"] for record in reader.records()))
    assert len(origin.requests) > 6000 and posts(origin)
    assert installed < 128 * 1024


def test_yarn(reader, origin, needs):
    needs(CLIENTS / "yarn")
    serve_packages(origin, {"lib": "1.0.0"})
    reader.write("work/package.json", "{}")
    reader.write("work/.yarnrc", 'registry "https://npm.test/"\ndisable-self-update-check true')
    assert (
        reader.ok(f"({CLIENTS}/yarn add lib && {CLIENTS}/yarn audit) >&2 && node -p 'require(\"lib\")'") == "from npm\n"
    )
    assert posts(origin) == {"audits"}


def test_go(reader, origin, needs):
    needs("go")
    archive, module = io.BytesIO(), "/lib.test/a/@v/v1.0.0"
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("lib.test/a@v1.0.0/a.go", "package a")
    origin.routes |= {f"{module}.info": static('{"Version": "v1.0.0"}'), f"{module}.mod": static("module lib.test/a")}
    origin.routes |= {
        f"{module}.zip": redirect("https://storage.test/zip?signature=1"),
        "/zip": static(archive.getvalue()),
    }
    reader.ok("GOPROXY=https://modules.test GOSUMDB=off GOFLAGS=-modcacherw go mod download lib.test/a@v1.0.0")
    assert [path.read_text() for path in reader.home.rglob("a.go")] == ["package a"]


def test_conda(reader, origin, needs):
    needs(CLIENTS / "conda")
    index = {"name": "acme", "version": "1", "build": "0", "build_number": 0, "depends": [], "noarch": "generic"}
    files = {"info/index.json": json.dumps(index), "info/files": "acme.txt", "acme.txt": "from conda"}
    packed = io.BytesIO(bz2.compress(gzip.decompress(services.tarball(files))))
    entry = index | {"md5": hashlib.md5(packed.getvalue()).hexdigest(), "size": len(packed.getvalue())}
    origin.routes["/c/noarch/repodata.json"] = static(json.dumps({"packages": {"acme-1-0.tar.bz2": entry}}), JSON)
    origin.routes["/c/noarch/acme-1-0.tar.bz2"] = static(packed.getvalue())
    reader.ok(f"{CLIENTS}/conda create -qy -p env --override-channels -c https://conda.test/c acme")
    assert (reader.work / "env/acme.txt").read_text() == "from conda"


def test_huggingface_hub(reader, origin, needs):
    needs(CLIENTS / "hf")
    headers = {"X-Repo-Commit": "a" * 40, "X-Linked-Etag": f'"{"b" * 64}"', "X-Linked-Size": 7}
    location = f"https://{'0a1b' * 8}.storage.test/file?signature=1"
    origin.routes["/a/b/resolve/main/w.bin"] = lambda handler: handler.reply(
        status=302, headers=headers | {"Location": location}
    )
    origin.routes |= {"/file": static("weights"), "/api/models/a/b/paths-info/main": static("[]", JSON)}
    code = "import huggingface_hub as h; h.get_paths_info('a/b', ['w.bin']); print(open(h.hf_hub_download('a/b', 'w.bin')).read())"
    assert reader.ok(f'HF_ENDPOINT=https://hub.test {CLIENTS}/python -c "{code}"') == "weights\n"
    assert posts(origin) == {"main"}


def test_gh_reads_an_issue(reader, origin, needs):
    needs("gh")
    issue = {"repository": {"hasIssuesEnabled": True, "issue": {"title": "It breaks", "number": 1}}}
    origin.routes["/graphql"] = static(json.dumps({"data": issue}), JSON)
    assert "It breaks" in reader.ok("gh issue view 1 --repo a/b --json title")
    assert posts(origin) == {"graphql"}


def test_chromium_loads_a_page(reader, origin, needs):
    needs("chromium")
    page = "<script src=//cdn.test/a.js></script><img src=//img.test/a.png>"
    origin.routes |= {"/": static(page, "text/html"), "/a.js": static("document.title = 'loaded'", "text/javascript")}
    code = """from playwright.sync_api import sync_playwright
with sync_playwright() as p:
    page = p.chromium.launch(executable_path='/usr/bin/chromium').new_page()
    page.goto('https://good.test/'); print(page.title())"""
    assert reader.ok(f'python -c "{code}"') == "loaded\n"


def test_yarn_sends_npms_token_to_its_own_alias_of_the_registry(user, origin, needs):
    needs(CLIENTS / "yarn")
    user.env["PATH"] += f":{CLIENTS}"
    npms, yarns = (
        urlsplit(user.call(tool, "config", "get", "registry").stdout.strip()).netloc for tool in ("npm", "yarn")
    )
    user.write(".npmrc", f"//{npms}/:_authToken={value('npm')}\n")
    user.write("work/package.json", "{}")
    for path, body in services.npm_package("@acme/lib", yarns).items():
        origin.routes[path] = services.with_login(static(body, JSON), f"Bearer {value('npm')}")
    user.ok("yarn add @acme/lib")
    assert npms != yarns and (user.work / "node_modules/@acme/lib/index.js").exists()
