"""A release is read by llama.cpp's gguf package, by huggingface_hub and by Ollama as its author means it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import gguf
import huggingface_hub
import pytest
import transformers

from programs import run

CARD = """---
license: other
license_name: acme-1.0
license_link: https://example.com/licence
model_creator: Acme
pipeline_tag: text-generation
language: [en, "no"]
tags: [safetensors, chemistry]
base_model: [acme-labs/tiny-v0.2, "https://huggingface.co/acme/other_one-7b", {name: Third, doi: 10.1/2}]
datasets: acme/web-text-v2
---
"""
NAMES = [
    *["Qwen3-30B-A3B-Instruct-2507", "Mixtral-8x7B-v0.1", "Phi-3.5-mini-128k-instruct", "gemma-2-it", "plain"],
    *["granite-3.1-120k-a40k-instruct", "bloom-0m1-chat", "Meta-Llama-3-v2", "t5-large-fp16-lora", "x-0_1M-small-dpo"],
]
QUICK = ["--method", "rtn", "--chunks", 1, "--eval-chunks", 1, "--allow-damaged"]


def general(path):
    fields = gguf.GGUFReader(path).fields
    return {name: field.contents() for name, field in fields.items() if name.startswith("general.")}


def theirs(folder, path):
    """Returns the keys that llama.cpp's converter would write, but for the name, which it spells with spaces."""
    writer = gguf.GGUFWriter(None, "llama")
    parameters = sum(int(tensor.n_elements) for tensor in gguf.GGUFReader(path).tensors)
    gguf.Metadata.load(None, folder, None, parameters).set_gguf_meta_model(writer)
    return {name: entry.value for name, entry in writer.kv_data[0].items() if name != "general.name"}


@pytest.mark.parametrize("name", NAMES)
def test_authorship_is_the_converters(zq, tiny, tmp_path, name):
    folder = shutil.copytree(tiny("llama"), tmp_path / name)
    (folder / "README.md").write_text(CARD)
    path = zq.convert(folder, tmp_path / "m.gguf")
    ours, wanted = general(path), theirs(folder, path)
    assert {key: ours.get(key) for key in wanted} == wanted
    assert {key for key in ours if key.endswith(("basename", "finetune", ".version"))} <= set(wanted)


def test_the_hub_reads_the_card(zq, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "tiny")
    (folder / "README.md").write_text(CARD)
    (tmp_path / "card.md").write_text("---\nbase_model: acme/tiny\n---\n## Thanks\n")
    options = ["--types", "Q8_0,Q4_K_L", "--quantized-by", "yes: #1", "--card-template", tmp_path / "card.md"]
    zq("release", folder, "-o", tmp_path / "out", *options, *QUICK)
    card = huggingface_hub.ModelCard.load(tmp_path / "out/README.md")
    data = card.data.to_dict()
    assert {"gguf", "imatrix", "chemistry"} <= set(data.pop("tags")) - {"safetensors"}
    assert data == {
        "license": "other",
        "license_name": "acme-1.0",
        "license_link": "https://example.com/licence",
        "base_model": "acme/tiny",
        "base_model_relation": "quantized",
        "pipeline_tag": "text-generation",
        "quantized_by": "yes: #1",
        "language": ["en", "no"],
    }
    assert card.text.endswith("## Thanks\n")


@contextlib.contextmanager
def serving_ollama(program, home):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"OLLAMA_HOST": host, "HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}

    def post(route, **body):
        with urllib.request.urlopen(f"http://{host}/api/{route}", json.dumps(body).encode()) as answer:
            return json.load(answer)

    with subprocess.Popen([program, "serve"], env=os.environ | env, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{host}/api/version"):
                    break
                time.sleep(0.1)
            yield env, post
        finally:
            server.terminate()


TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}\n"
    "{% endfor %}<|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    '{% for c in m.tool_calls or [] %}<tool_call>{"name":"{{ c.function.name }}","arguments":'
    "{{ c.function.arguments | tojson(separators=(',', ':')) }}}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% if not enable_thinking %}</think>{% endif %}"
    "{% endif %}"
)


def test_ollama_renders_what_transformers_does(zq, tiny, tmp_path):
    program = os.environ.get("ZQ_TEST_OLLAMA")
    if not program:
        pytest.skip("Ollama is not here: set ZQ_TEST_OLLAMA to its program")
    folder = shutil.copytree(tiny("llama"), tmp_path / "tiny")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    with contextlib.suppress(RuntimeError):  # a random model may not stop, and its Modelfile is all that counts
        zq("release", folder, "-o", tmp_path / "out", "--types", "Q8_0", *QUICK)
    call = {"function": {"name": "add", "arguments": {"x": 1}}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "Add"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]
    tools = [{"type": "function", "function": {"name": name, "description": "Sums"}} for name in ("add", "sum")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with serving_ollama(program, tmp_path) as (env, post):
        run(program, "create", "tiny", "-f", tmp_path / "out/Modelfile", **env)
        shown = post("show", model="tiny")
        assert {"tools", "thinking"} <= set(shown["capabilities"])
        assert {"temperature", "0.6", "top_k", "20"} <= set(shown["parameters"].split())
        for think in (True, False):
            answer = post("chat", model="tiny", messages=messages, tools=tools, think=think, _debug_render_only=True)
            assert answer["_debug_info"]["rendered_template"] == tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=True, enable_thinking=think
            )
