"""Each package is built from the checkout, and then used outside it on real models."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def root():
    return Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def run():
    def output(*command, **options):
        if not shutil.which(command[0]):
            pytest.skip(f"{command[0]} is not installed")
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=1800, **options).stdout

    return output


@pytest.fixture(scope="session")
def command(root, run, tmp_path_factory):
    program = tmp_path_factory.mktemp("bin") / "zq"
    run("go", "build", "-o", program, "./cmd/zq", cwd=root)
    return program


@pytest.fixture(scope="session")
def pull(command):
    def fetch(name):
        done = subprocess.run([command, "pull", "-q", name], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            pytest.skip(f"{name} cannot be downloaded: {done.stderr}")
        return name

    return fetch


@pytest.fixture(scope="session")
def chat_model(pull):
    return pull("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gguf(command, run, chat_model, tmp_path_factory):
    """In F16, where the order of a sum does not change the likeliest token."""
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    run(command, "convert", chat_model, "--type", "f16", "-q", "-o", path)
    return path


@pytest.fixture(scope="session")
def answer(command, run, gguf):
    """Gives the command's answer to a prompt."""

    def ask(prompt, tokens):
        flags = "-p", prompt, "-n", str(tokens), "--temperature", "0", "--json", "-q"
        return json.loads(run(command, "run", gguf, *flags))["text"]

    return ask
