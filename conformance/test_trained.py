"""Trained models that are too large for every run: a mixture of experts, and one that thinks and calls tools.

SmolLM3 takes 13 GB of memory in float32.
"""

import json

import anthropic
import numpy as np
import ollama
import openai
import pytest
import torch
import transformers

import checkpoints
from checkpoints import GRANITE_MOE, SMOLLM3
from programs import PROSE

pytestmark = pytest.mark.slow

TOLERANCE = 1e-3
CONTEXT = 64
QUESTION = [{"role": "user", "content": "What is the weather in Rome?"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Gives the weather in a city.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.mark.parametrize("name", [GRANITE_MOE, SMOLLM3])
def test_logits_equal_those_of_transformers_in_zq_and_in_llama_cpp(zq, probe, llama, download, name, tmp_path):
    folder = download(name)
    converted = zq.convert(folder, tmp_path / "model.gguf")
    tokens, from_llama = llama.log_probabilities(converted, PROSE, CONTEXT, tmp_path)
    converted.unlink()
    assert tokens == transformers.AutoTokenizer.from_pretrained(folder).encode(PROSE.read_text("utf-8"))[:CONTEXT]
    wanted = checkpoints.logits(folder, tokens)
    np.testing.assert_allclose(probe.sweep(folder, probe.levels()[-1], tokens), wanted, rtol=0, atol=TOLERANCE)
    wanted = torch.from_numpy(wanted[CONTEXT // 2 : -1]).log_softmax(-1).numpy()
    stored = wanted > wanted.max(-1, keepdims=True) - 15  # llama-perplexity's file keeps no more
    np.testing.assert_allclose(from_llama[stored], wanted[stored], rtol=0, atol=TOLERANCE)


@pytest.fixture(scope="module")
def url(zq, download, tmp_path_factory):
    model = tmp_path_factory.mktemp("smollm3") / "model.gguf"
    zq("convert", download(SMOLLM3), "--type", "q8_0", "-o", model)
    with zq.serving(model, "--alias", "m", "--ctx", 2048, "--ollama-compat") as address:
        yield address


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_smollm3_thinks_before_it_answers(client):
    messages = [{"role": "user", "content": "What is 2 + 3? Think very briefly."}]
    reply = client.chat.completions.create(model="m", messages=messages, temperature=0, max_completion_tokens=600)
    message = reply.choices[0].message
    assert reply.choices[0].finish_reason == "stop"
    assert "5" in message.content
    assert "think>" not in message.content
    assert message.reasoning_content
    assert "think>" not in message.reasoning_content


def test_smollm3_calls_a_tool_through_chat_completions_and_reads_the_result(client):
    request = {"model": "m", "tools": TOOLS, "temperature": 0, "max_completion_tokens": 100, "extra_body": NO_THINKING}
    message = client.chat.completions.create(messages=QUESTION, **request).choices[0].message
    call = message.tool_calls[0]
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Rome"})
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 31, "sky": "clear"}'}
    answer = client.chat.completions.create(messages=[*QUESTION, message, result], **request).choices[0].message
    assert "31" in answer.content


def test_smollm3_calls_a_tool_through_responses(client):
    tools = [{"type": "function", **FUNCTION}]
    reply = client.responses.create(
        model="m", input=QUESTION, tools=tools, temperature=0, max_output_tokens=100, reasoning={"effort": "none"}
    )
    call = next(item for item in reply.output if item.type == "function_call")
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Rome"})


def test_smollm3_calls_a_tool_through_anthropics_messages(url):
    tools = [{"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": PARAMETERS}]
    reply = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages.create(
        model="m",
        messages=QUESTION,
        tools=tools,
        max_tokens=100,
        thinking={"type": "disabled"},
        extra_body={"temperature": 0},
    )
    assert (reply.stop_reason, reply.content[-1].name) == ("tool_use", "get_weather")
    assert reply.content[-1].input == {"city": "Rome"}


def test_smollm3_calls_a_tool_through_ollama(url):
    options = {"temperature": 0, "num_predict": 100}
    reply = ollama.Client(url).chat("m", QUESTION, tools=TOOLS, think=False, options=options)
    call = reply.message.tool_calls[0].function
    assert (call.name, call.arguments) == ("get_weather", {"city": "Rome"})
