"""Real chat templates, with transformers' rendering of them as the reference.

The templates are those in llama.cpp's source tree, a checkout of which ZQ_TEST_LLAMA_SOURCE names. Which of them a test
must cover is read from their source, so that one which fails to render cannot drop out unseen.
"""

import contextlib
import copy
import datetime
import functools
import json
import os
import re
from pathlib import Path
from unittest import mock

import jinja2.sandbox
import pytest
from transformers.utils import chat_template_utils

from programs import ROOT

NOW = datetime.datetime(2025, 3, 9, 14, 5)
BOS, EOS = "<s>", "</s>"
CONTROL = re.compile(r"<\|[^<>\s|]*\|>|<\uff5c[^<>\s\uff5c]*\uff5c>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[e~\[")


def tool(name, **properties):
    described = {key: schema | {"description": f"The {key}."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": f"Runs {name}.", "parameters": parameters}}


TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
BERTH = {"type": "object", "properties": {"quay": TEXT, "depth": {"type": "number"}}, "additionalProperties": TEXT}
TOOLS = [
    tool("tide", port=TEXT, days=INTEGER, code=TEXT, metric={"type": "boolean"}),
    tool("tide_table", marks={"type": "array", "items": TEXT}, berth=BERTH),
    tool("write-note", body=TEXT),
    tool("clock"),
]
SIMPLE = ("tide", {"port": "Brest", "days": 2})
CALLS = {
    "simple": [SIMPLE],
    "typed": [("tide", {"port": "true", "days": -3, "code": "0420", "metric": False})],
    "nested": [("tide_table", {"marks": ["a, b", "7"], "berth": {"quay": "Nº 4", "depth": 7.5}})],
    "code": [("write-note", {"body": "if a < b && c:\n\tprint(\"it's {é} 🌊\", '\\n')\n</p>"})],
    "no arguments": [("clock", {})],
    "two": [SIMPLE, ("tide", {"port": "Cork"})],
}
QUESTION = {"role": "user", "content": "When is high tide?"}
REASONING, CONTENT = "The moon is full.\nSo the sea is high.", "At noon, <b>today</b>."


def calling(calls, as_text=False, **fields):
    listed = [
        {
            "id": f"abcd1234{i}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(a) if as_text else a},
        }
        for i, (name, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed} | fields


def results(count):
    return [{"role": "tool", "tool_call_id": f"abcd1234{i}", "content": f"result-{i}"} for i in range(count)]


GLOBALS = {"bos_token": BOS, "eos_token": EOS, "unk_token": "<unk>"}
CLOCK = mock.Mock(now=lambda: NOW)


@functools.cache
def compile_mutable(source):
    environment = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False, default=list)
    return environment.from_string(source)


def common_start(a, b):
    return os.path.commonprefix([a, b])  # noqa: RUF071 (they are no paths)


def reasoned(text):
    """Returns reasoning under each name that templates have for it."""
    return {"reasoning_content": text} | (dict.fromkeys(["reasoning", "thinking"], text) if text else {})


class Template:
    def __init__(self, path):
        self.name, self.source = path.stem, path.read_text()
        self.controls = sorted(set(CONTROL.findall(self.source)))
        # Some templates fail unless the caller knows to give these.
        self.needs = {"functions": json.dumps(TOOLS), "datetime": "today"} if "functools" in self.source else {}

    @mock.patch.object(chat_template_utils, "datetime", CLOCK)
    def render(self, messages, tools=None, variables=None, **options):
        """Returns None where transformers fails."""
        try:
            return chat_template_utils.render_jinja_template(
                [copy.deepcopy(messages)],
                tools=tools,
                chat_template=self.source,
                **GLOBALS | options | self.needs | (variables or {}),
            )[0][0]
        except Exception:
            return None

    def lenient(self, messages, variables, **options):
        """Renders with the tools, also where only transformers' sandbox is in the way, as of Kimi K2's list.append."""
        text = self.render(messages, TOOLS, variables, **options)
        if text is not None:
            return text
        try:
            given = GLOBALS | options | self.needs | variables
            return compile_mutable(self.source).render(messages=copy.deepcopy(messages), tools=TOOLS, **given)
        except Exception:
            return None

    def prompt(self, thinking):
        """Returns a request and its prompt."""
        variables = {"enable_thinking": thinking, "thinking": thinking} | (
            {"reasoning_effort": "high"} if thinking else {}
        )
        request = {"messages": [QUESTION], "tools": TOOLS, "variables": variables}
        return request, self.lenient([QUESTION], variables, add_generation_prompt=True)

    def spoken(self, message, marker):
        """Returns a request, and the text with which a model that was trained on the template gives the message."""
        fallback = None
        for thinking in (True, False):
            request, prompt = self.prompt(thinking)
            whole = self.lenient([QUESTION, message], request["variables"])
            if prompt is None or whole is None:
                continue
            prompt, whole = (text.rpartition(QUESTION["content"])[2] for text in (prompt, whole))
            # Some templates end with instructions, whoever has the last turn.
            _, _, trailer = self.lenient([QUESTION], request["variables"]).rpartition("<|END_OF_TURN_TOKEN|><|START")
            whole = whole.removesuffix("<|START" + trailer)
            common = common_start(prompt, whole)
            if marker not in whole[len(common) :]:
                continue
            if common == prompt:
                return {"request": request, "answer": whole[len(prompt) :], "follows": True}
            # The history differs from the prompt, as where it leaves out an empty block of reasoning.
            start = len(re.sub(r"<[^<>]*$", "", common))
            if not fallback or "reasoning" not in message:
                fallback = {"request": request, "answer": whole[start:], "follows": False}
        return fallback

    def job(self, cases, controls=True):
        now = NOW.isoformat() + "Z"
        known = self.controls if controls else []
        return {"template": self.source, "bos": BOS, "eos": EOS, "controls": known, "now": now, "cases": cases}


@pytest.fixture(scope="module")
def templates():
    folder = os.environ.get("ZQ_TEST_LLAMA_SOURCE")
    if not folder:
        pytest.skip("real templates are outside data: set ZQ_TEST_LLAMA_SOURCE to a checkout of llama.cpp")
    paths = sorted(Path(folder, "models/templates").glob("*.jinja"))
    assert paths, f"{folder} has no templates"
    return [Template(path) for path in [*paths, ROOT / "internal/text/prompt/deepseek4.jinja"]]


def run(probe, cases, controls=True):
    """Yields each template, label, case and result, for a dictionary of labelled cases for each template."""
    outcomes = probe.chat([template.job(list(own.values()), controls) for template, own in cases.items()])
    for (template, own), outcome in zip(cases.items(), outcomes, strict=True):
        for (label, case), result in zip(own.items(), outcome.get("cases") or [outcome] * len(own), strict=True):
            yield template, label, case, result


def report(what, count, faults):
    print(f"\n{what}: {count - len({name for name, *_ in faults})} of {count} templates")
    assert not faults, "\n".join(map(str, faults))


def test_rendering_equals_that_of_transformers(probe, templates):
    system = {"role": "system", "content": " Be brief. "}
    said = {"role": "assistant", "content": CONTENT, "reasoning_content": REASONING}
    languages = {"source_lang_code": "en", "target_lang_code": "de-DE"}
    conversations = {
        "question": ([QUESTION], None),
        "parts": ([{"role": "user", "content": [{"type": "text", "text": "Hello"} | languages]}], None),
        "turns": ([system, QUESTION, said, QUESTION], None),
        "tagged": ([QUESTION, {"role": "assistant", "content": f"<think>\n{REASONING}\n</think>\n\n{CONTENT}"}], None),
        "tools": ([system, QUESTION], TOOLS),
        "reasoned": ([QUESTION, calling([SIMPLE], reasoning_content=REASONING), *results(1), said, QUESTION], TOOLS),
        "as text": ([QUESTION, calling([SIMPLE], as_text=True), *results(1)], TOOLS),
    } | {label: ([QUESTION, calling(calls), *results(len(calls))], TOOLS) for label, calls in CALLS.items()}
    cases = {template: {} for template in templates}
    for template in templates:
        for label, (messages, tools) in conversations.items():
            for opens, variables in [
                (True, {}),
                (True, {"enable_thinking": False}),
                (False, {"enable_thinking": True}),
            ]:
                wanted = template.render(messages, tools, variables, add_generation_prompt=opens)
                if wanted is None and tools and "ids.append(" in template.source:
                    wanted = template.lenient(messages, variables, add_generation_prompt=opens)
                request = {"messages": messages, "tools": tools, "add_generation_prompt": opens}
                request["variables"] = variables | template.needs
                if wanted is not None:
                    cases[template][f"{label} {variables}"] = {"request": request, "plain": True, "wanted": wanted}
    # Those for speech call functions that only llama.cpp has.
    assert [template.name for template, own in cases.items() if not own and "tts_" not in template.source] == []
    faults = []
    for template, label, case, result in run(probe, cases):
        if result.get("prompt") != case["wanted"]:
            at = max(0, len(common_start(result.get("prompt", ""), case["wanted"])) - 30)
            got = result.get("error") or result["prompt"][at : at + 90]
            faults.append((template.name, label, got, case["wanted"][at : at + 90]))
    print(f"\n{sum(map(len, cases.values()))} renderings")
    report("equal", sum(map(bool, cases.values())), faults)


@pytest.fixture(scope="module")
def printed_calls(templates):
    """The cases of each template that prints a call."""
    cases = {}
    for template in templates:
        if "tool_calls" not in template.source:
            continue
        # A template may want the arguments as text, or print calls only where the content is null.
        forms = [
            functools.partial(calling, as_text=as_text, content=c) for c in ("", None) for as_text in (False, True)
        ]
        form = next((form for form in forms if template.spoken(form([SIMPLE], **reasoned("")), "Brest")), None)
        assert form, f"{template.name} reads tool_calls, and no rendering of it shows a call"
        for label, calls in CALLS.items():
            for reasoning in ("", REASONING):
                case = template.spoken(form(calls, **reasoned(reasoning)), calls[-1][0])
                if case and (label != "two" or "Cork" in case["answer"]) and reasoning in case["answer"]:
                    wanted = {"reasoning": reasoning, "content": "", "calls": calls}
                    cases.setdefault(template, {})[label + " reasoned" * bool(reasoning)] = case | {"wanted": wanted}
        case = template.spoken(form([SIMPLE], content=CONTENT, **reasoned("")), "Brest")
        # Nemotron 2 prints the two as separate turns, and its model stops after the first.
        if (
            case
            and case["follows"]
            and CONTENT in case["answer"].partition("Brest")[0]
            and "Assistant" not in case["answer"]
        ):
            # Harmony prints what stands beside a call as reasoning.
            wanted = {"reasoning": "", "content": "", "calls": [SIMPLE]}
            wanted["reasoning" if "analysis" in case["answer"] else "content"] = CONTENT
            cases[template]["after content"] = case | {"wanted": wanted}
    return cases


def misread(probe, cases, controls):
    faults = []
    for template, label, case, result in run(probe, cases, controls):
        if "error" in result or result["whole"] != result["bytes"]:
            faults.append((template.name, label, case["answer"], result | {"prompt": ""}))
            continue
        read = result["whole"]
        with contextlib.suppress(ValueError):
            read["calls"] = [(name, json.loads(arguments)) for name, arguments in read["calls"]]
        read["content"] = read["content"].strip()
        # Sorting the keys compares types too, where False would equal 0.
        if json.dumps(read, sort_keys=True) != json.dumps(case["wanted"], sort_keys=True):
            faults.append((template.name, label, case["answer"], read))
    return faults


@pytest.mark.parametrize("controls", [True, False], ids=["control tokens", "plain text"])
def test_a_printed_call_is_read_back_whole_and_by_bytes(probe, printed_calls, controls):
    report("calls", len(printed_calls), misread(probe, printed_calls, controls))


def test_a_long_argument_streams_before_its_call_ends(probe, printed_calls):
    body = "A line of the note. " * 100
    cases = {}
    for template, own in printed_calls.items():
        case = own.get("simple reasoned", own["simple"])
        answer = case["answer"].replace("Brest", body)
        # A call within reasoning may be a draft, and is held back. A model closes what its prompt opens, though its
        # template may leave that out of a history.
        _, prompt = template.prompt(case["request"]["variables"]["enable_thinking"])
        for opener, closer in UNPRINTED:
            if prompt.rstrip().endswith(opener.strip()) and closer.strip() not in answer:
                answer = REASONING + closer + answer
        cases[template] = {"long": case | {"answer": answer}}
    faults = [(t.name, result["early"]) for t, _, _, result in run(probe, cases) if result["early"] < len(body) // 4]
    report("streaming", len(cases), faults)


# These are the markers of models whose templates name them, but drop the reasoning from a history.
UNPRINTED = [
    ("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),
    ("<think>\n", "\n</think>\n\n"),
]
SHOWS_REASONING = re.compile(r"reasoning_content|\.thinking|</think>|\[/THINK\]|THINKING\||inner_prefix|FINAL RESPONSE")


@pytest.fixture(scope="module")
def printed_reasoning(templates):
    """The cases of each template that shows a sign of reasoning."""
    cases = {}
    parts = [{"type": "thinking", "thinking": REASONING}, {"type": "text", "text": CONTENT}]
    blocks = {"blocks": [{"type": "thoughts", "text": REASONING}, {"type": "response", "text": CONTENT}]}
    answered = {"reasoning": REASONING, "content": CONTENT, "calls": []}
    called = {"reasoning": REASONING, "content": "", "calls": [SIMPLE]}
    for template in templates:
        own = {}
        for label, message, wanted in [
            ("field", {"role": "assistant", "content": CONTENT} | reasoned(REASONING), answered),
            ("part", {"role": "assistant", "content": parts, "reasoning": REASONING}, answered),
            ("block", {"role": "assistant", "content": blocks}, answered),
            ("call", calling([SIMPLE], **reasoned(REASONING)), called),
        ]:
            case = template.spoken(message, REASONING)
            # A template that does not know a part prints it as data.
            shown = "Brest" if wanted["calls"] else CONTENT
            if case and shown in case["answer"] and not re.search(r"type.: ", case["answer"]):
                own[label] = case | {"wanted": wanted}
        opener, closer = next(((a, b) for a, b in UNPRINTED if b.strip() in template.source), (None, None))
        request, prompt = template.prompt(thinking=True)
        if not own and closer and prompt:
            start = "" if prompt.rstrip().endswith(opener.strip()) else opener
            own["unprinted"] = {"request": request, "answer": start + REASONING + closer + CONTENT, "wanted": answered}
        assert own or not SHOWS_REASONING.search(template.source), f"{template.name} reasons, and has no case"
        if own:
            cases[template] = own
    return cases


@pytest.mark.parametrize("controls", [True, False], ids=["control tokens", "plain text"])
def test_reasoning_is_read_back_whole_and_by_bytes(probe, printed_reasoning, controls):
    report("reasoning", len(printed_reasoning), misread(probe, printed_reasoning, controls))


def test_the_grammar_of_a_forced_call_takes_what_the_template_prints(probe, printed_calls):
    cases = {
        template: {label: case for label, case in own.items() if case["follows"] and label != "after content"}
        for template, own in printed_calls.items()
    }
    faults = [(t.name, label, case["answer"]) for t, label, case, result in run(probe, cases) if not result["forced"]]
    report("forced", sum(map(bool, cases.values())), faults)


def test_any_history_is_accepted_and_nothing_of_it_is_lost(probe, templates):
    system = {"role": "system", "content": "Be-brief."}
    two, said = calling(CALLS["two"], as_text=True), {"role": "assistant", "content": "Said-so."}
    long_ids = json.loads(json.dumps([two, *results(2)]).replace("abcd1234", "toolu_01A09q90qw90lq91783"))
    no_ids = json.loads(re.sub(r"abcd1234\d", "", json.dumps([two, *results(2)])))
    broken = calling([SIMPLE])
    broken["tool_calls"][0]["function"]["arguments"] = '{"port": "Brest", "da'
    shown = ["Brest", "Cork", "result-0", "result-1", "tide_table"]
    histories = {
        "two calls": ([system, QUESTION, two, *results(2)], [*shown, "Be-brief."]),
        "long ids": ([QUESTION, *long_ids], shown),
        "no ids": ([QUESTION, *no_ids], shown),
        "all at once": ([QUESTION, two | said | {"reasoning_content": "Hm."}, *results(2), QUESTION], shown),
        "two rounds": ([QUESTION, two, *results(2), two, *results(2), said, QUESTION], ["Said-so."]),
        "cut call": ([QUESTION, broken, *results(1)], ["result-0"]),
        "no result": ([QUESTION, two, QUESTION], []),
        "out of turn": ([said, QUESTION, system, QUESTION, said, said, QUESTION], ["Said-so."]),
    }
    cases = {
        template: {
            label: {"request": {"messages": messages, "tools": TOOLS}} for label, (messages, _) in histories.items()
        }
        for template in templates
        if QUESTION["content"] in (template.lenient([QUESTION], {}) or template.render([QUESTION]) or "")
    }
    faults = []
    for template, label, _, result in run(probe, cases):
        lost = [word for word in histories[label][1] if word not in result.get("prompt", "")]
        if lost or "error" in result:
            faults.append((template.name, label, result.get("error") or lost))
    report("history", len(cases), faults)


def test_a_prefill_is_rendered_as_in_transformers_and_is_continued(probe, templates):
    messages = [QUESTION, {"role": "assistant", "content": "High tide is at"}]
    cases = {}
    for template in templates:
        if wanted := template.render(messages, continue_final_message=True):
            request = {"messages": messages, "continue_final_message": True, "variables": template.needs}
            cases[template] = {"prefill": {"request": request, "answer": " noon.", "wanted": wanted}}
    faults = [
        (template.name, result)
        for template, _, case, result in run(probe, cases)
        if result.get("prompt") != case["wanted"]
        or result["bytes"] != {"reasoning": "", "content": " noon.", "calls": []}
    ]
    report("prefill", len(cases), faults)
