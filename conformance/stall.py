"""Measures the gaps between one client's tokens while two others send the costliest known constraints.

Usage: python conformance/stall.py ZQ VOCABULARY.gguf. It is a benchmark, so run nothing beside it.
"""

import concurrent.futures
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import numpy as np
from gguf.gguf_reader import GGUFReader
from gguf.gguf_writer import GGUFWriter

from programs import Zq

WIDTH = 32
TOKENS = 1000
COSTLY = [
    "(" + "|".join(f".*{letter}.{{30}}" for letter in "etaoinshrdlucmfwypvb") + ")!",
    r"(?=.*a.{20}$)(?=.*e.{19}$)(?=.*t.{18}$)(?!.*o.{17}$).*",
]


def write_model(vocabulary: Path, path: Path) -> None:
    """The model is one tiny random block, so that the constraints' work is all there is to see."""
    fields, writer = GGUFReader(vocabulary).fields, GGUFWriter(path, "llama")
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    rows = {"token_embd": len(fields["tokenizer.ggml.tokens"].data)}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        rows[f"blk.0.{name}"] = WIDTH
    random = np.random.default_rng(1)
    for name, count in rows.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.1, (count, WIDTH)).astype(np.float32))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gaps(url: str) -> str:
    request = {"prompt": "a", "max_tokens": TOKENS, "stream": True, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    with httpx.stream("POST", url, json=request, timeout=60, trust_env=False) as reply:
        times = [time.perf_counter() for line in reply.raise_for_status().iter_lines() if line.startswith("data")]
    median, most = np.percentile(np.diff(times) * 1000, [50, 100])
    return f"median {median:.1f} ms, most {most:.1f} ms"


def send_until(stop: threading.Event, url: str, pattern: str) -> None:
    """A refusal is an answer too. The bias makes the model choose a token that the patterns go on from."""
    request = {"prompt": "a", "max_tokens": 20, "regex": pattern, "logit_bias": {"198": 30}}
    with httpx.Client(timeout=60, trust_env=False) as client:
        while not stop.is_set():
            client.post(url, json=request)


def main(zq: Path, vocabulary: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        write_model(vocabulary, model)
        with Zq(zq).serving(model) as address, concurrent.futures.ThreadPoolExecutor() as pool:
            url = f"{address}/v1/completions"
            for _ in range(3):
                print("alone: ", gaps(url))
                stop = threading.Event()
                others = [pool.submit(send_until, stop, url, pattern) for pattern in COSTLY]
                try:
                    print("beside:", gaps(url))
                finally:
                    stop.set()
                for other in others:
                    other.result()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
