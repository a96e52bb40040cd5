"""The official SDKs of OpenAI, Anthropic, Ollama and MCP work against zq serve."""

import asyncio
import collections
import concurrent.futures
import contextlib
import http.client
import json
import re
import resource
import subprocess
import sys
from pathlib import Path
from typing import Literal

import anthropic
import httpx
import mcp
import numpy as np
import ollama
import openai
import pydantic
import pytest
import torch
import transformers

import checkpoints
from checkpoints import EMBEDDER, RANKER, SMOLLM2

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": PARAMETERS}}
# A scripted model goes on from the cue at the end.
TEMPLATE = (
    "{# It may <think></think>. #}"
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if messages[-1].role != 'tool' %}@call{% elif 'sun in Rome' in messages[-1].content %}@done{% endif %}"
)
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'


@pytest.fixture(scope="module")
def url(zq, download, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name, model in {"embedder": EMBEDDER, "ranker": RANKER}.items():
        (folder / name).symlink_to(download(model))
    checkpoints.scripted(folder / "scripted", TEMPLATE, ["@call", "<think>Hm.</think>", CALL], ["@done", "Sunny."])
    flags = ["--alias", "chat", "--isq", "Q8_0", "--cache-dir", folder / "cache", "--models-dir", folder]
    with zq.serving(download(SMOLLM2), *flags, "--ollama-compat", "--mcp-server", "--api-key", "key") as address:
        yield address


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, _strict_response_validation=True)


def test_openai_chats_and_completions(client):
    request = {"model": "chat", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 30}
    whole = client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].logprobs.content[0].top_logprobs[0].logprob == whole.choices[0].logprobs.content[0].logprob
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        joined = stream.get_final_completion()
    assert joined.choices[0].message.content == whole.choices[0].message.content
    assert joined.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1

    text = client.completions.create(model="chat", prompt="1, 2, 3,", stop=["6"], temperature=0, logprobs=1)
    assert (text.choices[0].text, text.choices[0].finish_reason) == (" 4, 5, ", "stop")


def test_echo_scores_a_prompt_as_transformers_does(zq, tiny):
    folder, tokens = tiny("llama"), [5, 80, 33, 200, 7, 91]
    with zq.serving(folder) as url:
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        reply = client.completions.create(model="m", prompt=[tokens], echo=True, logprobs=1, max_tokens=1)
    wanted = torch.log_softmax(torch.tensor(checkpoints.logits(folder, tokens)), dim=-1)
    logprobs = reply.choices[0].logprobs
    assert logprobs.token_logprobs[0] is None
    np.testing.assert_allclose(logprobs.token_logprobs[1:-1], wanted[range(5), tokens[1:]], atol=0.01)
    np.testing.assert_allclose([max(top.values()) for top in logprobs.top_logprobs[1:]], wanted.amax(-1), atol=0.01)


def test_openai_schemas_and_forced_calls(client):
    class Place(pydantic.BaseModel):
        country: Literal["France", "Italy"]
        millions: int = pydantic.Field(ge=1, le=99)

    assert (
        client.chat.completions.parse(model="chat", messages=QUESTION, response_format=Place).choices[0].message.parsed
    )
    assert client.responses.parse(model="chat", input=QUESTION, text_format=Place).output_parsed
    choice = client.chat.completions.create(
        model="chat", messages=QUESTION, tools=[TOOL], tool_choice="required", parallel_tool_calls=False
    ).choices[0]
    assert choice.finish_reason == "tool_calls"
    assert json.loads(choice.message.tool_calls[0].function.arguments)["city"] in ("Paris", "Rome")


def test_openai_embeddings_reranking_and_errors(client, url):
    texts = ["A cat sat.", "A kitten sits.", "Bond yields rose."]
    lenient = openai.OpenAI(
        base_url=f"{url}/v1", api_key="key"
    )  # the strict client refuses the base64 that it asks for
    vectors = np.array([item.embedding for item in lenient.embeddings.create(model="embedder", input=texts).data])
    floats = client.embeddings.create(model="embedder", input=texts[0], encoding_format="float").data[0].embedding
    np.testing.assert_allclose(vectors[0], floats, atol=1e-7)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.3
    ranked = client.post("/rerank", body={"model": "ranker", "query": "finance", "documents": texts}, cast_to=object)
    assert ranked["results"][0]["index"] == 2
    assert {model.id for model in client.models.list()} == {"chat", "embedder", "ranker", "scripted"}

    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="gpt", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as error:
        client.completions.create(model="chat", prompt="1" * 9000)
    assert error.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{url}/v1", api_key="other").models.list()


def test_openai_responses(client):
    request = {"model": "scripted", "tools": [{"type": "function", **TOOL["function"]}]}
    with client.responses.stream(**request, input=QUESTION) as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "sun in Rome"}
    items = [item.model_dump(exclude_none=True) for item in first.output]
    assert client.responses.create(**request, input=[*QUESTION, *items, result]).output_text == "Sunny."
    with client.responses.stream(model="chat", input=QUESTION, temperature=0) as stream:
        assert "Paris" in "".join(event.delta for event in stream if event.type == "response.output_text.delta")


def test_anthropic(url):
    client = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)
    request = {"model": "scripted", "max_tokens": 40, "tools": [{"name": "weather", "input_schema": PARAMETERS}]}
    with client.messages.stream(**request, messages=QUESTION) as stream:
        first = stream.get_final_message()
    assert (first.content[0].thinking, first.content[1].input, first.stop_reason) == (
        "Hm.",
        {"city": "Rome"},
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "sun in Rome"}
    turns = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.messages.create(**request, messages=turns)
    assert (second.content[0].text, second.stop_reason) == ("Sunny.", "end_turn")
    counted = client.messages.count_tokens(model="scripted", tools=request["tools"], messages=turns).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens
    cut = client.messages.create(model="chat", max_tokens=2, system="Be brief.", messages=QUESTION)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    rest = client.messages.create(model="chat", max_tokens=2, messages=begun, extra_body={"temperature": 0})
    assert rest.content[0].text.startswith(" Paris")

    strict = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0, _strict_response_validation=True)
    assert sorted(model.id for model in strict.models.list(limit=3)) == ["chat", "embedder", "ranker", "scripted"]


def test_ollama(url):
    client = ollama.Client(url, headers={"Authorization": "Bearer key"})
    parts = list(client.chat("scripted", QUESTION, tools=[TOOL], stream=True))
    assert (parts[0].message.thinking, parts[1].message.tool_calls[0].function.arguments) == ("Hm.", {"city": "Rome"})
    turns = [*QUESTION, parts[1].message, {"role": "tool", "content": "sun in Rome"}]
    assert client.chat("scripted", turns, tools=[TOOL]).message.content == "Sunny."
    assert "Paris" in client.generate("chat:latest", QUESTION[0]["content"], options={"temperature": 0}).response
    assert len(client.embed("embedder", ["a", "long " * 900]).embeddings[1]) == 384
    assert client.show("chat").modelinfo["general.architecture"] == "llama"
    assert {"chat", "scripted"} <= {m.model for m in client.ps().models} <= {m.model for m in client.list().models}
    with pytest.raises(ollama.ResponseError, match="ollama-manage"):
        client.pull("a/b")


def test_a_prompt_with_tools_equals_that_of_transformers(zq, tmp_path):
    folder = checkpoints.scripted(tmp_path, TEMPLATE, ["@call"])
    schema = {"type": "object", "$defs": {"z": {"minimum": 1.0, "title": "<é&東>"}, "a": {}}, "properties": {}}
    tools = [{"type": "function", "function": {"parameters": schema, "name": "f"}}]
    wanted = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(QUESTION, tools, return_dict=False)
    with zq.serving(folder) as url:
        for _ in range(2):
            assert httpx.post(f"{url}/tokenize", json={"messages": QUESTION, "tools": tools}).json()["tokens"] == wanted


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_many_clients_with_the_largest_bodies_are_refused_within_a_gibibyte(zq, tiny):
    limit = 32 << 20
    shapes = [
        ("/v1/chat/completions", b'{"messages": [', b"0,", b"0]}"),
        ("/v1/chat/completions", b'{"messages": [', b'{"role":"user"},', b"{}]}"),
        ("/v1/chat/completions", b'{"messages": [{"role": "user", "content": "', b"7", b'"}]}'),
        ("/v1/messages", b'{"messages": [{"role": "user", "content": "', b"a\\n", b'"}]}'),
        ("/v1/messages/count_tokens", b'{"messages": [{"role": "user", "content": "', b"7", b'"}]}'),
        ("/v1/responses", b'{"input": "a", "text": {"format": {"type": "json_schema", "schema": [', b"[],", b"0]}}}"),
        ("/v1/completions", b'{"prompt": [', b"0,", b"0]}"),
        ("/tokenize", b'{"content": "', b"a", b'"}'),
    ]
    bodies = [
        (path, (head + item * ((limit - len(head + tail)) // len(item)) + tail).ljust(limit))
        for path, head, item, tail in shapes
    ]

    def send(number):
        path, body = bodies[number % len(bodies)]
        with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)) as connection:
            connection.request("POST", path, body)
            return connection.getresponse().status

    command = [zq.path, "serve", tiny("llama"), "--port", "0", "--json", "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            resource.prlimit(server.pid, resource.RLIMIT_DATA, (1 << 30, 1 << 30))
            url = json.loads(server.stdout.readline())["url"]
            with concurrent.futures.ThreadPoolExecutor(64) as clients:
                statuses = collections.Counter(clients.map(send, range(64)))
            assert set(statuses) == {400, 429}
            # Two such bodies are let in at a time, so now each shape is parsed beside another of its kind.
            with concurrent.futures.ThreadPoolExecutor(2) as clients:
                for number in range(len(bodies)):
                    assert 400 in set(clients.map(send, [number, number])) <= {400, 429}
            assert httpx.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1}).status_code == 200
            peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) >> 10
            print(f"The statuses were {statuses}, and the server's peak {peak} MiB.")
        finally:
            server.terminate()


def test_zq_is_an_mcp_server(zq, url, download):
    async def use(server, model):
        async with mcp.Client(server) as session:
            assert {tool.name for tool in (await session.list_tools()).tools} == {"generate", "embed", "list_models"}
            return (await session.call_tool(*model)).structured_content

    with pytest.raises(ExceptionGroup):
        asyncio.run(use(f"{url}/mcp", ("list_models", {})))  # without the key
    stdio = mcp.StdioServerParameters(command=str(zq.path), args=["mcp", str(download(EMBEDDER))])
    assert len(asyncio.run(use(mcp.stdio_client(stdio), ("embed", {"texts": ["a"]})))["embeddings"][0]) == 384
    with zq.serving(download(SMOLLM2), "--mcp-server") as open_url:
        request = {"prompt": QUESTION[0]["content"], "temperature": 0}
        assert "Paris" in asyncio.run(use(f"{open_url}/mcp", ("generate", request)))["text"]


WEATHER = """
from mcp.server import MCPServer
server = MCPServer("weather")
@server.tool()
def weather(city: str) -> str:
    return "sun in " + city
server.run()
"""


def test_zq_runs_the_tools_of_an_mcp_server(zq, tmp_path):
    folder = checkpoints.scripted(tmp_path / "model", TEMPLATE, ["@call", CALL], ["@done", "Sunny."])
    servers = {"weather": {"command": sys.executable, "args": ["-c", WEATHER]}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    with zq.serving(folder, "--enable-mcp", "--mcp-config", tmp_path / "mcp.json") as url:
        choice = httpx.post(f"{url}/v1/chat/completions", json={"messages": QUESTION}).json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Sunny.", "stop")
