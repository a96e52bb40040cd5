"""zq and huggingface_hub push one release to one mock on the loopback interface, and must leave the same there."""

import hashlib
import json
import subprocess
import sys
import time

import httpx
import huggingface_hub
import pytest

from programs import ROOT, run

# The official client takes its settings from the environment as it is imported.
UPLOAD = """
import sys
import huggingface_hub

huggingface_hub.create_repo("owner/official", private=True)
huggingface_hub.upload_folder(repo_id="owner/official", folder_path=sys.argv[1])
"""


@pytest.fixture(scope="module")
def mock_program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    run("go", "install", "./internal/testkit/testhub/mockhub", cwd=ROOT, GOBIN=str(folder), CGO_ENABLED="0")
    return folder / "mockhub"


@pytest.fixture
def hub(mock_program, tmp_path):
    """Gives the variables that lead to a new mock."""
    with subprocess.Popen([mock_program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mock:
        started = json.loads(mock.stdout.readline())
        yield {
            "HF_ENDPOINT": started["url"],
            "HF_TOKEN": started["token"],
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }


@pytest.fixture(scope="module")
def release(zq, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("push") / "release"
    flags = ["--types", "Q8_0,Q5_0,Q4_0", "--method", "rtn", "--chunks", 1, "--eval-chunks", 1, "--ctx", 32]
    zq("release", tiny("llama"), "-o", folder, "--allow-damaged", *flags)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".gitattributes"}


def log_of(hub):
    return httpx.get(hub["HF_ENDPOINT"] + "/log", trust_env=False).json()


def check_repository(hub, name, release, folder):
    api = huggingface_hub.HfApi(endpoint=hub["HF_ENDPOINT"], token=hub["HF_TOKEN"])
    info = api.model_info(name)
    assert info.private
    assert int(info.sha, 16) == 2, "the mock counts commits, and the first is its own"
    for sibling in info.siblings:
        api.hf_hub_download(name, sibling.rfilename, cache_dir=folder)
    (snapshot,) = folder.glob("models--*/snapshots/*")
    assert contents(snapshot) == contents(release)
    assert log_of(hub)["leaks"] == 0


def test_the_official_client_passes_the_mock(hub, release, tmp_path):
    run(sys.executable, "-c", UPLOAD, release, **hub)
    check_repository(hub, "owner/official", release, tmp_path / "back")


def test_a_killed_push_goes_on_without_sending_a_finished_file_again(zq, hub, release, tmp_path):
    sizes = {hashlib.sha256(data).hexdigest(): len(data) for data in contents(release).values()}
    command = [zq.path, "push", release, "owner/ours", "--json"]
    httpx.post(hub["HF_ENDPOINT"] + "/hold?after=2", trust_env=False)
    with subprocess.Popen(command, env=hub) as push:
        while not log_of(hub)["held"]:
            assert push.poll() is None
            time.sleep(0.02)
        push.kill()
    finished = log_of(hub)["stored"]
    assert len(finished) == 2

    httpx.post(hub["HF_ENDPOINT"] + "/hold", trust_env=False)
    output, said = run(*command, **hub)
    assert hub["HF_TOKEN"] not in output.decode() + said
    assert [file["sha256"] for file in json.loads(output)["files"] if not file["sent"]] == finished
    assert [log_of(hub)["received"][oid] for oid in finished] == [sizes[oid] for oid in finished]
    check_repository(hub, "owner/ours", release, tmp_path / "back")
