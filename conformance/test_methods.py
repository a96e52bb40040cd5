"""On trained models, the default method never loses more than plain rounding of the same mix."""

import pytest

from checkpoints import GPT2, GRANITE_MOE, SMOLLM2

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mix", ["IQ2_XS", "Q3_K_M", "Q4_1"])
@pytest.mark.parametrize("name", [GPT2, SMOLLM2, GRANITE_MOE])
def test_the_default_is_no_worse_than_rtn(zq, download, name, mix, tmp_path):
    common = [download(name), "--chunks", 4, "--allow-damaged", "-o", tmp_path / "model.gguf"]
    best = zq("quantize", *common, "--type", mix, "--save-plan", tmp_path / "plan.json")
    plain = zq("quantize", *common, "--method", "rtn", "--plan", tmp_path / "plan.json")
    assert best["tensor_bytes"] == plain["tensor_bytes"]
    assert best["eval"]["kld_mean"] <= plain["eval"]["kld_mean"]
