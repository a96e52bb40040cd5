"""Each family's reasoning and calls are read as its models write them, which is not always as a template prints them.

The answers are model-written, after the forms in each publisher's documentation.
"""

import pytest

from test_templates import CONTENT, REASONING, SIMPLE, misread, report, run, templates  # noqa: F401 (a fixture)

CORK = ("tide", {"port": "Cork"})
JSON, JSON_CORK = '{"port": "Brest", "days": 2}', '{"port": "Cork"}'
THOUGHT = f"{REASONING}\n</think>\n\n"
ANALYSIS = f"<|channel|>analysis<|message|>{REASONING}<|end|><|start|>assistant"
CHANNEL = f"<|channel>thought\n{REASONING}\n<channel|>"
XML = "<tool_call>\n<function=tide>\n<parameter=port>\n{}\n</parameter>\n{}</function>\n</tool_call>"
XML_CALLS = XML.format("Brest", "<parameter=days>\n2\n</parameter>\n") + "\n" + XML.format("Cork", "")
GEMMA_CALLS = (
    '<|tool_call>call:tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>'
    '<|tool_call>call:tide{port:<|"|>Cork<|"|>}<tool_call|>'
)
GLM_CALLS = (
    "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>2</arg_value>\n</tool_call>\n"
    "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Cork</arg_value>\n</tool_call>"
)
GLM_TIGHT_CALLS = GLM_CALLS.replace("\n", "")
LFM_CALLS = '<|tool_call_start|>[tide(port="Brest", days=2), tide(port="Cork")]<|tool_call_end|>'
HERMES = '<tool_call>\n{{"name": "tide", "arguments": {}}}\n</tool_call>'
HERMES_CALLS = HERMES.format(JSON) + "\n" + HERMES.format(JSON_CORK)
MISTRAL_CALLS = f"[TOOL_CALLS]tide[ARGS]{JSON}[TOOL_CALLS]tide[ARGS]{JSON_CORK}"
KIMI = "<|tool_call_begin|>functions.tide:{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
KIMI_CALLS = f"<|tool_calls_section_begin|>{KIMI.format(7, JSON)}{KIMI.format(8, JSON_CORK)}<|tool_calls_section_end|>"
DSML = "\uff5cDSML\uff5c"
DSML_PORT = f'<{DSML}invoke name="tide">\n<{DSML}parameter name="port" string="true">{{}}</{DSML}parameter>\n'
DSML_CALLS = (
    f'\n\n<{DSML}tool_calls>\n{DSML_PORT.format("Brest")}<{DSML}parameter name="days" string="false">2'
    f"</{DSML}parameter>\n</{DSML}invoke>\n{DSML_PORT.format('Cork')}</{DSML}invoke>\n</{DSML}tool_calls>"
)

# For each template: how reasoning is written after its prompt, if at all, and two calls.
FAMILIES = {
    "Qwen3.5-4B": (THOUGHT, XML_CALLS),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (THOUGHT, XML_CALLS),
    "google-gemma-4-31B-it": (CHANNEL, GEMMA_CALLS),
    "GLM-4.6": (f"\n<think>{REASONING}</think>\n", GLM_CALLS),
    "GLM-4.7-Flash": (f"{REASONING}</think>", GLM_TIGHT_CALLS),
    "LFM2-8B-A1B": ("", LFM_CALLS),
    "LFM2.5-Instruct": ("", LFM_CALLS),
    "LFM2.5-8B-A1B": (f"<think>{REASONING}</think>", LFM_CALLS.replace('"', "'")),
    "ibm-granite-granite-4.0": ("", HERMES_CALLS),
    "ibm-granite-granite-4.1": ("", HERMES_CALLS),
    "HuggingFaceTB-SmolLM3-3B": (f"<think>\n{THOUGHT}", HERMES_CALLS),
    "mistralai-Ministral-3-14B-Reasoning-2512": (f"[THINK]{REASONING}[/THINK]", MISTRAL_CALLS),
    "Mistral-Small-3.2-24B-Instruct-2506": ("", MISTRAL_CALLS.replace("[ARGS]", "[CALL_ID]a1B2c3D4e[ARGS]")),
    "deepseek4": (f"{REASONING}</think>", DSML_CALLS),
    "Kimi-K2-Instruct": ("", KIMI_CALLS),
    "moonshotai-Kimi-K2": ("", KIMI_CALLS),
    "Kimi-K2-Thinking": (f"<think>{REASONING}</think>", KIMI_CALLS),
}
# Harmony has one call in a turn. Its recipient may stand after the channel or before it.
HARMONY_CALLS = {
    "recipient last": f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{JSON}<|call|>",
    "recipient first": f" to=functions.tide<|channel|>commentary <|constrain|>json<|message|>{JSON}<|call|>",
    "no constraint": f"<|channel|>commentary to=functions.tide<|message|>{JSON}<|call|>",
    "in the analysis": f"<|channel|>analysis to=functions.tide code<|message|>{JSON}<|call|>",
}
PREAMBLE = f"<|channel|>commentary<|message|>{CONTENT}<|end|><|start|>assistant"
# These are in the vocabularies, though some templates never print them.
MARKERS = ["<|constrain|>", "<|tool_call_start|>", "<|tool_call_end|>", '<|"|>', DSML]


@pytest.fixture(scope="module")
def written(templates):  # noqa: F811
    named, cases = {template.name: template for template in templates}, {}

    def add(name, label, answer, reasoning, content="", calls=()):
        template, wanted = named[name], {"reasoning": reasoning, "content": content, "calls": calls}
        template.controls = sorted({*template.controls, *(marker for marker in MARKERS if marker in answer)})
        request, _ = template.prompt(thinking=True)
        cases.setdefault(template, {})[label] = {"request": request, "answer": answer, "wanted": wanted}

    for name, (thought, calls) in FAMILIES.items():
        reasoning = REASONING if thought else ""
        add(name, "answer", thought + CONTENT, reasoning, CONTENT)
        add(name, "calls", thought + calls, reasoning, calls=[SIMPLE, CORK])
        add(name, "content and calls", thought + CONTENT + calls, reasoning, CONTENT, [SIMPLE, CORK])
    harmony = "openai-gpt-oss-120b"
    add(harmony, "answer", f"{ANALYSIS}<|channel|>final<|message|>{CONTENT}<|return|>", REASONING, CONTENT)
    for label, call in HARMONY_CALLS.items():
        add(harmony, "calls" if label == "recipient last" else label, ANALYSIS + call, REASONING, calls=[SIMPLE])
        add(harmony, f"{label}, at once", call, "", calls=[SIMPLE])
    add(harmony, "preamble", ANALYSIS + PREAMBLE + HARMONY_CALLS["recipient last"], REASONING, CONTENT, [SIMPLE])
    return cases


@pytest.mark.parametrize("controls", [True, False], ids=["control tokens", "plain text"])
def test_answers_are_read_whole_and_by_bytes(probe, written, controls):
    # Only the vocabulary tells of LFM2's syntax where its template prints no calls.
    cases = {t: own for t, own in written.items() if controls or t.name not in ("LFM2-8B-A1B", "LFM2.5-Instruct")}
    report("read", len(cases), misread(probe, cases, controls))


def test_the_grammar_of_a_forced_call_takes_the_usual_form(probe, written):
    cases = {template: {"calls": own["calls"]} for template, own in written.items()}
    faults = [(t.name, case["answer"]) for t, _, case, result in run(probe, cases) if not result["forced"]]
    report("forced", len(cases), faults)
