"""zq and huggingface_hub read each other's cache and saved login. The hub is a mock on the loopback interface."""

import hashlib
import http.server
import json
import re
import sys
import threading
import time
import urllib.parse
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import _shared_blobs

from programs import run

COMMIT = "1" * 40
FILES = {"config.json": b"{}", "tokenizer.json": b'{"a": 1}', "model.safetensors": bytes(range(256)) * 400}
WEIGHTS = FILES["model.safetensors"]
XET_HASH = "ab" * 32


def describe(name):
    data = FILES[name]
    blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()
    item = {"type": "file", "path": name, "size": len(data), "oid": blob}
    if data is WEIGHTS:
        item["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        item["xetHash"] = XET_HASH
    return item


class Handler(http.server.BaseHTTPRequestHandler):
    """Offers the same files under any name."""

    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(data)}).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_GET(self):
        path = urllib.parse.urlsplit(self.path).path
        self.server.tokens.append(self.headers["Authorization"])
        if "/tree/" in path:
            self.answer([describe(name) for name in FILES])
        elif path.startswith("/api/"):
            self.answer({"id": "o/m", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]})
        else:
            self.send_file(path.rsplit("/", 1)[1])

    do_HEAD = do_GET

    def send_file(self, name):
        item, data = describe(name), FILES[name]
        headers = {"X_Repo_Commit": COMMIT, "ETag": f'"{item.get("lfs", item)["oid"]}"'}
        if self.command == "GET":
            self.server.downloads.append(name)
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            first, last = int(asked[1]), int(asked[2])
            self.answer(data[first : last + 1], 206, Content_Range=f"bytes {first}-{last}/{len(data)}", **headers)
        else:
            self.answer(data, **headers)

    def do_POST(self):
        form = dict(urllib.parse.parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.server.renewals.append((self.path, form))
        number = len(self.server.renewals)
        self.answer({"access_token": f"access{number}", "refresh_token": f"refresh{number}", "expires_in": 3600})


@pytest.fixture
def hub(zq, tmp_path):
    """The mock, with methods that run either program against it in a home of their own."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads, server.tokens, server.renewals, server.cache = [], [], [], tmp_path / "hub"
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        env |= {"HF_HUB_CACHE": str(server.cache), "HF_TOKEN_PATH": str(tmp_path / "token"), "HF_HUB_DISABLE_XET": "1"}
        env |= {"HF_HUB_OFFLINE": "", "HUGGING_FACE_HUB_TOKEN": "", "HF_HUB_DISABLE_TELEMETRY": "1"}

        def python(code, **more):
            return run(sys.executable, "-c", f"import huggingface_hub as hf; {code}", **env | more)[0].decode().strip()

        server.python = python
        server.zq = lambda *words, **more: json.loads(run(zq.path, *words, "--json", **env | more)[0])
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def scan(hub):
    found = huggingface_hub.scan_cache_dir(hub.cache)
    assert not found.warnings
    return found


@pytest.mark.parametrize("links", [{}, {"HF_HUB_DISABLE_SYMLINKS": "1"}], ids=["links", "no links"])
def test_each_finds_what_the_other_fetched(hub, links):
    ours = hub.zq("pull", "hf.co/o/ours", **links)["path"]
    theirs = hub.python("print(hf.snapshot_download('o/theirs'))", **links)
    assert len(hub.downloads) == 2 * len(FILES)
    for offline in ["1", ""]:
        assert hub.python("print(hf.snapshot_download('o/ours'))", TRANSFORMERS_OFFLINE=offline) == ours
        assert hub.zq("pull", "o/theirs", TRANSFORMERS_OFFLINE=offline)["path"] == theirs
    assert len(hub.downloads) == 2 * len(FILES)
    assert {repo.size_on_disk for repo in scan(hub).repos} == {sum(map(len, FILES.values()))}


def test_both_keep_the_shared_store(hub):
    def share(name):
        """Does what huggingface_hub does after a download over Xet, which the mock does not speak."""
        snapshot = Path(hub.python(f"print(hf.snapshot_download('{name}'))"))
        blob = str((snapshot / "model.safetensors").resolve())
        assert _shared_blobs.publish_blob_to_shared_store(
            blob_path=blob, xet_hash=XET_HASH, cache_dir=hub.cache, expected_size=len(WEIGHTS)
        )

    share("o/first")
    share("o/second")
    linked = Path(hub.zq("pull", "o/ours")["path"]) / "model.safetensors"
    assert hub.downloads.count("model.safetensors") == 2
    assert [model["bytes"] // len(WEIGHTS) for model in hub.zq("list")] == [1, 1, 1]

    assert hub.zq("delete", "o/first@main")["freed_bytes"] < len(WEIGHTS)
    (second,) = (repo for repo in scan(hub).repos if repo.repo_id == "o/second")
    huggingface_hub.HFCacheInfo(
        size_on_disk=0, repos=frozenset([second]), incomplete_files=frozenset(), warnings=[], cache_dir=hub.cache
    ).delete_revisions(COMMIT).execute()
    assert [repo.repo_id for repo in scan(hub).repos] == ["o/ours"]
    assert not _shared_blobs.unreferenced_shared_blobs(hub.cache)
    assert linked.read_bytes() == WEIGHTS

    assert hub.zq("delete", "o/ours")["freed_bytes"] > len(WEIGHTS)
    assert not _shared_blobs.shared_store_blob_paths(hub.cache)


def test_each_renews_the_login_that_the_other_saved(hub, tmp_path):
    expired = int(time.time()) - 60
    hub.python(
        "from huggingface_hub.utils._auth import _save_token as save; save('hf_other', 'é; #1');"
        f"save('access0', 'oauth-me', refresh_token='refresh0', expires_at={expired})"
    )
    (tmp_path / "token").write_text("access0")
    hub.zq("pull", "o/m")
    assert set(hub.tokens) == {"Bearer access1"}

    # The mock's tokens last an hour, so the next program renews again.
    stored = hub.python("hf.get_token(); print(ascii(hf.utils.get_stored_tokens()))")
    assert stored == ascii({"oauth-me": "access2", "é; #1": "hf_other"})
    (path, form), theirs = hub.renewals
    assert (path, form | {"refresh_token": "refresh1"}) == theirs
