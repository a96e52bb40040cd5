"""Fixtures: the programs, built once, and the models that several tests share."""

import functools
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from playwright.sync_api import sync_playwright

import checkpoints
from programs import ROOT, Llama, Probe, Zq, run

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    run("go", "install", "./cmd/zq", "./conformance/probe", cwd=ROOT, GOBIN=str(folder), CGO_ENABLED="0")
    return folder


@pytest.fixture(scope="session")
def zq(installed):
    return Zq(installed / "zq")


@pytest.fixture(scope="session")
def probe(installed):
    return Probe(installed / "probe")


@pytest.fixture(scope="session")
def llama():
    folder = Path(os.environ.get("LLAMA_BIN", "")).resolve()
    if not (folder / "llama-quantize").exists():
        pytest.fail(f'{folder} has no llama-quantize: run "make conformance", or set LLAMA_BIN', pytrace=False)
    return Llama(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a random checkpoint, for the arguments of checkpoints.build."""

    @functools.cache
    def make(architecture, **options):
        # llama.cpp would want particular tokens of a model with "phi3" in its name.
        return checkpoints.save(checkpoints.build(architecture, **options), tmp_path_factory.mktemp("tiny"))

    return make


@pytest.fixture(scope="session")
def download():
    """Gives the folder of a hub model in the Hugging Face cache."""

    @functools.cache
    def fetch(name):
        wanted = ["*config.json", "tokenizer.json", "vocab.json", "merges.txt", "modules.json", "chat_template.jinja"]
        wanted += ["chat_template.json", "model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
        try:
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns="onnx/*"))
        except OSError as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if response is not None and response.status_code in (403, 404):
                pytest.skip(f"the hub answers {response.status_code} for {name}")
            raise

    return fetch


@pytest.fixture(scope="session")
def outside_texts():
    folder = Path(os.environ.get("ZQ_TEST_DATA") or ROOT.parent / "shared/data") / "text"
    files = sorted(path for path in folder.glob("*") if path.is_file())
    if not files:
        pytest.skip("text/ is outside data and is not here: set ZQ_TEST_DATA to the folder that holds it")
    return files


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)
