"""lm-eval scores a task through zq serve as it does through transformers."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from checkpoints import SMOLLM2
from programs import ROOT

ITEMS = 200


@pytest.mark.slow
def test_the_local_completions_back_end_agrees_with_transformers(zq, download, tmp_path):
    lm_eval = pytest.importorskip("lm_eval", reason="it needs: pip install 'lm-eval[api]' accelerate")
    rows = Path(os.environ.get("ZQ_TEST_DATA") or ROOT.parent / "shared/data") / "tasks/arc-easy.jsonl"
    if not rows.exists():
        pytest.skip("tasks/ is outside data and is not here: set ZQ_TEST_DATA to the folder that holds it")
    task = {
        "task": "arc",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows)}, "cache_dir": str(tmp_path / "data")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{query}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "arc.yaml").write_text(json.dumps(task))
    tasks = pytest.importorskip("lm_eval.tasks").TaskManager(include_path=str(tmp_path), include_defaults=False)

    def score(back_end, **arguments):
        result = lm_eval.simple_evaluate(back_end, arguments, ["arc"], limit=ITEMS, task_manager=tasks)
        points = [100 * result["results"]["arc"][f"{metric},none"] for metric in ("acc", "acc_norm")]
        return points, np.array([value for item in result["samples"]["arc"] for value, _ in item["filtered_resps"]])

    folder = download(SMOLLM2)
    with zq.serving(folder) as url:
        points, sums = score("local-completions", base_url=f"{url}/v1/completions", model="m", batch_size=8)
    wanted, wanted_sums = score("hf", pretrained=str(folder), dtype="float32", device="cpu", batch_size=8)
    worst = np.abs(sums - wanted_sums).max()
    print(f"zq has {points}, and transformers {wanted}. Of {len(sums)} answers the worst differs by {worst} nats.")
    np.testing.assert_allclose(points, wanted, atol=0.5)
    assert worst < 0.05
