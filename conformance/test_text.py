"""Token ids, chat prompts and stop tokens."""

import pytest
import transformers

import checkpoints
from checkpoints import GPT2, SMOLLM2, SPECIAL


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_token_ids_equal_transformers(zq, download, outside_texts, name):
    # This class follows tokenizer.json. AutoTokenizer puts GPT-2's split rule in place of
    # SmolLM2's, and so loses the split into digits that zq and llama.cpp keep.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(download(name))
    for path in outside_texts:
        text = path.read_bytes()
        got, wanted = zq("tokenize", name, stdin=text), tokenizer.encode(text.decode(), verbose=False)
        # pytest's own account of two such long lists takes minutes.
        first = next((i for i, (a, b) in enumerate(zip(got, wanted, strict=False)) if a != b), None)
        assert first is None, f"{path.name}: {got[first : first + 8]} for {wanted[first : first + 8]}"
        assert len(got) == len(wanted), path.name


@pytest.mark.parametrize("system", [None, "Answer in one short sentence."])
def test_greedy_chat_answer_equals_transformers(zq, download, system):
    folder, question, limit = download(SMOLLM2), "What is the capital of France?", 16
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question})
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    answer = checkpoints.load(folder).generate(**prompt, do_sample=False, max_new_tokens=limit)[0, length:].tolist()
    stopped = answer[-1] == tokenizer.eos_token_id

    flags = ["--system", system] if system else []
    assert zq("run", SMOLLM2, "-p", question, "--temperature", 0, "--max-tokens", limit, *flags) == {
        "prompt_tokens": length,
        "tokens": answer[:-1] if stopped else answer,
        "text": tokenizer.decode(answer, skip_special_tokens=True),
        "finish_reason": "stop" if stopped else "length",
    }


def test_generation_stops_on_both_eos_ids(zq, llama, tiny, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(tiny("llama")).convert_tokens_to_ids
    first, second, other = SPECIAL
    model = checkpoints.build("llama")
    checkpoints.teach(model, [ids([*"ab", first, "c"]), ids([*"de", second, "f"]), ids([*"gh", other, "i"])])
    model.generation_config.eos_token_id = ids([first, second])
    converted = zq.convert(checkpoints.save(model, tmp_path), tmp_path / "model.gguf")

    for prompt, text in [("a", "b"), ("d", "e")]:
        reply = zq.complete(converted, prompt, 3)
        assert (reply["text"], reply["finish_reason"]) == (text, "stop")
        assert llama.complete(converted, prompt, 3) == f"{text} [end of text]"
    # A special token that is not listed stops neither.
    assert zq.complete(converted, "g", 3)["tokens"] == ids(["h", other, "i"])
    assert llama.complete(converted, "g", 3) == "hi"


def test_generation_stops_where_the_template_ends_a_turn(zq, llama, tiny, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(tiny("llama")).convert_tokens_to_ids
    marker = SPECIAL[2]  # no file lists it, and llama.cpp does not know its spelling
    model = checkpoints.build("llama")
    checkpoints.teach(model, [ids([*"ab", marker, "c"])])
    checkpoints.save(model, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}" + marker + "{% endfor %}")
    converted = zq.convert(tmp_path, tmp_path / "model.gguf")

    reply = zq.complete(converted, "a", 3)
    assert (reply["text"], reply["finish_reason"]) == ("b", "stop")
    assert llama.complete(converted, "a", 3) == "b [end of text]"
