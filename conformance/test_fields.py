"""Each field of the SDKs' request types, and of llama-server's manual, is held, refused by name, or known harmless."""

import collections.abc
import importlib
import json
import os
import re
import types
import typing
from pathlib import Path

import httpx
import ollama
import pydantic
import pytest
import typing_extensions

import checkpoints
from programs import ROOT

# The template prints all that it is given, so that a field which is held changes the prompt.
TEMPLATE = (
    "{# It may <think></think>. #}{{ enable_thinking }}{{ reasoning_effort }}{{ verbosity }}"
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}{{ m.name }}{{ m.tool_call_id }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.id }}{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|endoftext|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
QUESTION = [{"role": "user", "content": "a"}]
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}}
FUNCTION = {"name": "f", "parameters": SCHEMA}
FEW = {"seed": 1, "max_tokens": 3}
MANUAL = (ROOT / "docs/requests.md").read_text()
HARMLESS = re.findall(r"`([\w.]+)`", MANUAL.split("## Ignored")[1].split("\n\n")[1])

# Where a type allows any string or number, but its protocol does not.
VALUES = {
    "model": ["m"],
    "name": ["f"],
    "tool_name": ["f"],
    "arguments": ['{"a": 1}'],
    "definition": ['start: "a"'],
    "file_data": ["data:text/plain;base64,YWJj"],
    "logit_bias": [{"70": 100}],
    "keep_alive": ["5m"],
    "template": ["Q: {{ .Prompt }}"],
    "num_ctx": [20, 9999],
}


def hints(kind):
    """Returns the fields of a TypedDict or a pydantic model and those that it requires, or None for another type."""
    if typing_extensions.is_typeddict(kind):
        full = typing_extensions.get_type_hints(kind, include_extras=True)
        required = [key for key, hint in full.items() if typing.get_origin(hint) is typing.Required]
        return typing_extensions.get_type_hints(kind), required
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel) and kind.__module__.startswith("ollama"):
        fields = kind.model_fields
        return {key: f.annotation for key, f in fields.items()}, [key for key, f in fields.items() if f.is_required()]
    return None


def examples(kind, key, depth=0):
    """Yields the path to a field within a type, and a least value of the type that has it. The first path is empty."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is ollama.Image:
        yield (), "YWJj"
    elif key in ("parameters", "input_schema", "schema", "output_schema") or (key == "format" and origin is dict):
        yield (), SCHEMA
    elif origin in (typing.Union, types.UnionType):
        for choice in arguments:
            yield from examples(choice, key, depth)
    elif origin in (typing.Literal, typing_extensions.Literal):
        yield from (((), value) for value in (["m"] if key == "model" else arguments))
    elif origin in (list, collections.abc.Iterable, collections.abc.Sequence) or "SequenceNotStr" in str(origin):
        yield from ((path, [value]) for path, value in examples(arguments[0], key, depth))
    elif hints(kind):
        yield from members(kind, depth)
    elif origin in (dict, collections.abc.Mapping) or kind is object:
        yield (), VALUES.get(key, [{"type": "function", "name": "f"}])[0]
    elif kind in (str, int, float, bool):
        plain = {str: ["abc"], int: [2], float: [0.125], bool: [True, False]}[kind]
        yield from (((), value) for value in [v for v in VALUES.get(key, []) if type(v) is kind] or plain)


def members(kind, depth):
    fields, required = hints(kind)
    least = {key: next(examples(fields[key], key, depth + 1))[1] for key in required}
    yield (), least
    for key, hint in fields.items():
        for path, value in examples(hint, key, depth + 1) if depth < 7 else ():
            yield (key, *path), least | {key: value}


def sdk(module, name):
    return getattr(importlib.import_module(module), name)


def anthropic_route(path, module, name):
    return path, sdk(module, name), {"messages": QUESTION, "tools": [{"name": "f", "input_schema": SCHEMA}], **FEW}


OLLAMA = {"stream": False, "options": {"seed": 1, "num_predict": 3}}
ROUTES = {
    "chat": (
        "/v1/chat/completions",
        sdk("openai.types.chat.completion_create_params", "CompletionCreateParamsStreaming"),
        {"messages": QUESTION, "tools": [{"type": "function", "function": FUNCTION}], **FEW},
    ),
    "completions": (
        "/v1/completions",
        sdk("openai.types.completion_create_params", "CompletionCreateParamsStreaming"),
        {"prompt": "a", **FEW},
    ),
    "responses": (
        "/v1/responses",
        sdk("openai.types.responses.response_create_params", "ResponseCreateParamsStreaming"),
        {"input": "a", "tools": [{"type": "function", **FUNCTION}], **FEW},
    ),
    "embeddings": (
        "/v1/embeddings",
        sdk("openai.types.embedding_create_params", "EmbeddingCreateParams"),
        {"model": "embedder", "input": "a"},
    ),
    "messages": anthropic_route("/v1/messages", "anthropic.types.message_create_params", "MessageCreateParamsBase"),
    "beta": anthropic_route("/v1/messages", "anthropic.types.beta.message_create_params", "MessageCreateParamsBase"),
    "ollama-chat": ("/api/chat", ollama._types.ChatRequest, {"messages": QUESTION, **OLLAMA}),
    "ollama-generate": ("/api/generate", ollama._types.GenerateRequest, {"prompt": "a", **OLLAMA}),
    "ollama-embed": ("/api/embed", ollama._types.EmbedRequest, {"model": "embedder", "input": "a"}),
}
# The SDK sends these as headers.
HEADERS = {"betas", "user_profile_id", "workspace_id"}

# These fields, and all within these groups, are read, but one short answer of a random model need not show it.
# Some are accepted only with the value that asks for nothing.
SUBTLE_GROUPS = {
    *("stream_options", "options", "tool_choice", "reasoning", "thinking", "text", "context_management"),
    *("output_config", "resumption"),
}
SUBTLE_FIELDS = {
    *("frequency_penalty", "presence_penalty", "stop", "stop_sequences", "keep_alive", "parallel_tool_calls", "strict"),
    *("defer_loading", "namespace", "environment", "truncation", "truncate", "signature", "output_config", "clear_at"),
    *("type", "media_type", "modalities", "background", "async", "allowed_callers", "citations", "enabled"),
}


@pytest.fixture(scope="module")
def post(zq, download, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    checkpoints.scripted(folder / "m", TEMPLATE, ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    (folder / "embedder").symlink_to(download(checkpoints.EMBEDDER))
    with zq.serving("--models-dir", folder, "--ollama-compat", "-t", 1) as url, httpx.Client(base_url=url) as client:
        yield lambda path, body: client.post(path, json={"model": "m"} | body, timeout=120)


def steps(name):
    return tuple(re.sub(r"\[\d+\]", "", name).split("."))


def verdict(reply, path):
    """Returns what became of the field at a path: "refused", "ignored", "read", or else what is wrong."""
    if reply.status_code == 400:
        error = reply.json()["error"]
        message = error if isinstance(error, str) else error["message"]
        if "not a field that this route holds" in message:
            return f"unknown: {message}"
        return "refused" if path[0] in message else f"refused without its name: {message}"
    if reply.status_code != 200:
        return f"status {reply.status_code}: {reply.text}"
    for name in reply.headers.get("Zq-Ignored-Fields", "").split(", "):
        # The header names an item that is left out by its type.
        if name and path[: len(steps(name.removesuffix(".type")))] == steps(name.removesuffix(".type")):
            listed = any(f".{name}".endswith(f".{harmless}") for harmless in HARMLESS)
            of_history = path[0] in ("messages", "input") or name in ("tools", "tools.tools")
            return "ignored" if listed or of_history else f"ignored, but {name} is not in the manual"
    return "read"


VOLATILE = re.compile(
    r'"(\w*id|created\w*|\w+_duration|\w*cache\w*|timings|input_tokens_details)":("[^"]*"|\d+|\{[^}]*\})'
)


def outcome(reply):
    """Returns a reply without what differs between two runs of one request."""
    text = reply.text
    if usage := re.search(r'"cache_read_input_tokens":(\d+),"input_tokens":(\d+)', text):
        text = text.replace(usage[0], str(int(usage[1]) + int(usage[2])))
    return VOLATILE.sub("", text)


def without(value, path):
    if isinstance(value, list):
        return [without(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    if len(path) == 1:
        return {key: item for key, item in value.items() if key != path[0]}
    return {key: without(item, path[1:]) if key == path[0] else item for key, item in value.items()}


@pytest.mark.parametrize("route", ROUTES)
def test_each_field_of_an_sdk_is_accounted_for(post, route):
    url, kind, base = ROUTES[route]
    replies, faults, read, effective = {}, {}, set(), set()

    def ask(body):
        text = json.dumps(body)
        if text not in replies:
            replies[text] = post(url, body)
        return replies[text]

    for key, hint in hints(kind)[0].items():
        for rest, value in examples(hint, key) if key not in HEADERS | {"model"} else ():
            path = (key, *rest)
            if key == "options":
                value = base.get(key, {}) | value if rest else base.get(key, {})
            body = base | {key: value}
            reply = ask(body)
            result = verdict(reply, path)
            if result not in ("read", "refused", "ignored"):
                faults[".".join(path)] = result
            elif result == "read" and path not in effective and value != {}:
                read.add(path)
                other = without(body, path) if rest else base
                if outcome(reply) != outcome(ask(other)):
                    effective.add(path)
    assert not faults
    assert not {path for path in read - effective if path[0] not in SUBTLE_GROUPS and path[-1] not in SUBTLE_FIELDS}


# The routes of the manual's sections, with a request that each answers.
LLAMA_ROUTES = {
    "/completion": {"prompt": "a", **FEW},
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [70]},
    "/apply-template": {"messages": QUESTION},
    "/embedding": {"model": "embedder", "content": "a"},
    "/infill": {"input_prefix": "a", "input_suffix": "b", **FEW},
    "/v1/chat/completions": {"messages": QUESTION, **FEW},
    "/v1/responses": {"input": "a", **FEW},
    "/v1/messages": {"messages": QUESTION, **FEW},
}


def test_each_field_of_llama_servers_manual_is_accounted_for(post):
    source = os.environ.get("ZQ_TEST_LLAMA_SOURCE")
    if not source:
        pytest.skip("llama-server's manual is outside data: set ZQ_TEST_LLAMA_SOURCE to a checkout of llama.cpp")
    manual = (Path(source) / "tools/server/README.md").read_text()
    options = {}
    for section in manual.split("\n### POST `")[1:]:
        request = re.split(r"\n#|\*\*Response|\*Examples", section)[0]
        options.setdefault(section.split("`")[0], re.findall(r"^(?:- )?`(\w+)` ?:", request, re.MULTILINE))
    assert len(options["/completion"]) > 40
    for url in ("/infill", "/v1/chat/completions"):  # The manual says that these take those too.
        options[url] += [name for name in options["/completion"] if name != "prompt"]

    # No reader takes this value, so one that reads the field must complain of it.
    faults, nonsense = {}, [[[[True]]]]
    for url, base in LLAMA_ROUTES.items():
        assert options[url]
        for name in options[url]:
            result = verdict(post(url, base | {name: nonsense}), (name,))
            if result not in ("refused", "ignored"):
                faults[f"{url} {name}"] = result
    assert not faults
