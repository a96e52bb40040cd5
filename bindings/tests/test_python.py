import gc
import importlib
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def site(root, run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, root / "bindings/python")
    return folder


@pytest.fixture(scope="module")
def zq(site):
    sys.path.insert(0, str(site))
    return importlib.import_module("zq")


@pytest.fixture(scope="module")
def engine(zq, gguf):
    with zq.ZenEngine(gguf, device="cpu") as opened:
        yield opened


def test_the_wheel_carries_the_command(run, site):
    printed = run(site / "bin/zq", "version", "--json", env=os.environ | {"PYTHONPATH": str(site)})
    assert json.loads(printed)["go"].startswith("go1.")


def test_answers_are_the_commands(engine, answer):
    want = answer(QUESTION, 12)
    pieces = list(engine.generate_stream(QUESTION, max_tokens=12))
    assert len(pieces) > 3
    assert "".join(pieces) == engine.generate([{"role": "user", "content": QUESTION}], max_tokens=12) == want
    assert engine.generate(QUESTION, stop="Paris") == want[: want.index("Paris")]


def test_unfinished_streams_and_threads_do_not_block(engine, answer):
    unfinished = engine.generate_stream("Tell a story.")
    next(unfinished)
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(lambda q: engine.generate(q, max_tokens=6), [QUESTION] * 3)) == {answer(QUESTION, 6)}


def test_a_stream_keeps_its_engine_open(zq, gguf, answer):
    pieces = zq.Engine(gguf).generate_stream(QUESTION, max_tokens=6)
    gc.collect()
    assert "".join(pieces) == answer(QUESTION, 6)


def test_embeddings(zq, pull):
    texts = ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."]
    cat, kitten, rates = np.array(zq.Engine(pull("sentence-transformers/all-MiniLM-L6-v2")).embed(texts))
    assert cat @ cat == pytest.approx(1, abs=1e-4)
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


def test_jobs(zq, chat_model, tmp_path):
    stages = []
    made = zq.quantize(chat_model, tmp_path / "q.gguf", method="rtn", chunks=2, no_eval=True, progress=stages.append)
    assert made["bytes"] == (tmp_path / "q.gguf").stat().st_size
    assert stages[-1].done == stages[-1].total
    scored = zq.evaluate(made["output"], chat_model, chunks=2, max_kld=1e-6)
    assert 0.005 < scored["kld_mean"] < 0.2
    assert scored["verdict"] == "fail"
    rows = zq.bench(made["output"], prompts=[8], decodes=[4], repetitions=1)
    assert [(row["n_prompt"], row["n_gen"], row["avg_ts"] > 0) for row in rows] == [(8, 0, True), (0, 4, True)]


def test_errors_are_exceptions(zq, engine, tmp_path):
    with pytest.raises(zq.Error, match=r"absent\.gguf"):
        zq.Engine(tmp_path / "absent.gguf")
    for wrong, says in ({"colour": 1}, "colour"), ({"max_tokens": "9"}, "max_tokens"), ({"top_p": np.nan}, "finite"):
        with pytest.raises(zq.UsageError, match=says):
            engine.generate("a", **wrong)


def test_ctrl_c_stops_a_job_and_leaves_no_file(zq, engine, chat_model, tmp_path):
    threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        zq.quantize(chat_model, tmp_path / "q.gguf", method="rtn")
    assert not list(tmp_path.iterdir())
    assert engine.generate(QUESTION, max_tokens=2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_refused(zq, engine):
    if (child := os.fork()) == 0:
        try:
            engine.generate("a")
        finally:
            os._exit(7 if isinstance(sys.exception(), zq.Error) else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
