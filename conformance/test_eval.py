"""zq eval agrees with llama-perplexity on tasks, and reads its saved logits. llama.cpp takes zq's control vectors."""

import random

import numpy as np
import pytest

from programs import PROSE


@pytest.fixture
def model(zq, tiny, tmp_path):
    return zq.convert(tiny("llama"), tmp_path / "model.gguf")


def test_hellaswag(zq, llama, model, tmp_path):
    words, draw, lines = [w for w in PROSE.read_text("utf-8").split() if w.isalpha()], random.Random(1), []
    for _ in range(100):
        texts = [" ".join(draw.choices(words, k=draw.randint(2, 6))) for _ in range(5)]
        lines += [texts[0], str(draw.randrange(4)), *texts[1:]]
    (tmp_path / "tasks.txt").write_text("\n".join(lines))
    ours = zq("eval", model, "--chunks", 1, "--task", tmp_path / "tasks.txt")["tasks"][0]["accuracy"]["value"]
    assert ours == pytest.approx(llama.hellaswag(model, tmp_path / "tasks.txt", 100))


def test_llama_perplexitys_base_file(zq, llama, model, tmp_path):
    llama.log_probabilities(model, PROSE, 256, tmp_path)
    small = zq.quantize(model, "Q4_0", tmp_path / "small.gguf")
    direct = zq("eval", small, "--base", model, "-f", PROSE, "--ctx", 256, "--chunks", 1)
    saved = zq("eval", small, "--base", tmp_path / "logits")
    assert (saved["kld_mean"], saved["base_ppl"]) == pytest.approx((direct["kld_mean"], direct["base_ppl"]), rel=2e-3)


def test_llama_cpp_steers_alike(zq, llama, model, tmp_path):
    (tmp_path / "a").write_text("one thing\nanother")
    (tmp_path / "b").write_text("something else")
    zq("steer", model, "--toward", tmp_path / "a", "--away", tmp_path / "b", "-o", tmp_path / "vector.gguf")
    llama.log_probabilities(model, PROSE, 256, tmp_path, "--control-vector", tmp_path / "vector.gguf")
    losses = [
        zq("eval", model, "--base", tmp_path / "logits", *flags)["kld_mean"]
        for flags in ([], ["--steer", tmp_path / "vector.gguf"])
    ]
    assert np.less([100 * losses[1], 0.01], losses[0]).all()
