import functools
import http.server
import json
import shutil
import threading

import numpy as np
import pytest
from playwright.sync_api import Error, expect, sync_playwright

QUESTION = "What is the capital of France?"
PACKAGE = "/node_modules/@zenlm/zq"
LOAD = f"""async (url) => {{
  const {{ EdgeModel }} = await import("{PACKAGE}/index.js");
  const steps = [];
  globalThis.model = await EdgeModel.load(url, {{ onProgress: (step) => steps.push(step) }});
  return steps;
}}"""


@pytest.fixture(scope="module")
def site(root, run, gguf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run("npm", "pack", "--silent", root / "bindings/browser", cwd=folder)
    run("npm", "install", "--silent", "--prefix", folder, *folder.glob("*.tgz"))
    (folder / "model.gguf").symlink_to(gguf)
    (folder / "page.gguf").write_text("<!doctype html>Please sign in.")
    with (folder / "huge.gguf").open("wb") as file:
        file.truncate(3 * 10**9)
    return folder


@pytest.fixture
def requests():
    return []


@pytest.fixture
def page(site, requests, tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("Cache-Control", "no-store" if self.path.endswith(".gguf") else "max-age=3600")
            super().end_headers()

        def log_request(self, *_):
            requests.append(f"{self.command} {self.path}")

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site))
    threading.Thread(target=server.serve_forever).start()
    try:
        with sync_playwright() as playwright:
            opened = playwright.chromium.launch_persistent_context(tmp_path, executable_path=chromium).new_page()
            opened.goto(f"http://127.0.0.1:{server.server_port}{PACKAGE}/demo.html")
            yield opened
    finally:
        server.shutdown()


def test_node_answers_and_exits(run, site, answer):
    script = f"""import {{ EdgeModel }} from "@zenlm/zq";
        console.log(await (await EdgeModel.load("model.gguf")).generate("{QUESTION}", {{ maxTokens: 8 }}));"""
    assert run("node", "--input-type=module", "-e", script, cwd=site) == answer(QUESTION, 8) + "\n"


def test_a_conversation_streams_stops_and_resets(page, answer):
    page.evaluate(LOAD, "/model.gguf")
    pieces, recalled, forgotten, aborted = page.evaluate(
        """async (question) => {
          const pieces = [], again = () => model.generate("Which country did I ask about?", { maxTokens: 16 });
          for await (const piece of model.generate_stream("Tell a long story.")) break;
          for await (const piece of model.generate_stream(question, { maxTokens: 8 })) pieces.push(piece);
          const recalled = await again();
          await model.reset();
          const aborted = model.generate("Tell a long story.", { signal: AbortSignal.timeout(100) });
          return [pieces, recalled, ...(await Promise.all([again(), aborted.catch((error) => error.name)]))];
        }""",
        QUESTION,
    )
    assert len(pieces) > 3
    assert "".join(pieces) == answer(QUESTION, 8)
    assert recalled != forgotten == answer("Which country did I ask about?", 16)
    assert aborted == "TimeoutError"


def test_logits_are_the_native_ones(page, root, run, gguf):
    page.evaluate(LOAD, "/model.gguf")
    for text in "The capital of France is", "def fibonacci(n):\n    if n", "Es war einmal ein":
        ours = np.array(page.evaluate("async (text) => Array.from(await model.logits(text))", text))
        native = np.array(json.loads(run("go", "run", "./bindings/tests/logits", gguf, text, cwd=root)))
        p, q = (logits - np.logaddexp.reduce(logits) for logits in (native, ours))
        assert np.exp(p) @ (p - q) < 1e-6


def test_a_reload_downloads_nothing(page, requests, gguf):
    steps = page.evaluate(LOAD, "/model.gguf")
    size = gguf.stat().st_size
    assert steps[0]["loaded"] < size
    assert steps[-1] == {"loaded": size, "total": size, "cached": False}
    page.reload()
    requests.clear()
    assert page.evaluate(LOAD, "/model.gguf") == [{"loaded": size, "total": size, "cached": True}]
    assert requests == []


def test_wrong_files_are_refused_and_not_kept(page, requests):
    for name, says in ("huge", r"3\.00 GB"), ("absent", "404"), ("page", r"page\.gguf is a web page"):
        with pytest.raises(Error, match=says):
            page.evaluate(LOAD, f"/{name}.gguf")
    assert "GET /huge.gguf" not in requests
    assert page.evaluate("async () => (await (await caches.open('zq-models-1')).keys()).length") == 0


def test_the_demo_chats_and_keeps_text_as_text(page):
    page.get_by_label("Model URL").fill("/model.gguf")
    page.get_by_role("button", name="Load").click()
    expect(page.get_by_role("status")).to_have_text("Ready.", timeout=120_000)
    page.get_by_label("Message").fill("<b>Hello</b>")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".assistant")).not_to_be_empty(timeout=120_000)
    expect(page.locator(".user")).to_have_text("<b>Hello</b>")
