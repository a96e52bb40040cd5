"""Record what llama.cpp's samplers make of random logits: python record.py LIBLLAMA > llama.jsonl."""

import ctypes
import json
import random
import sys
from ctypes import c_float, c_int32, c_size_t, c_void_p
from typing import Any

SIZE = 16
ORDER = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
CASES: list[dict[str, Any]] = [
    {"top_k": 9, "top_p": 0.9, "min_p": 0.05, "temperature": 0.7},
    {"top_p": 0.1, "min_keep": 3},
    {"min_p": 0.9, "min_keep": 4},
    {"typical_p": 0.6},
    {"typical_p": 0.05, "min_keep": 5, "top_k": 12},
    {"top_n_sigma": 1.2, "temperature": 3},
    {"xtc_probability": 1, "xtc_threshold": 0.08},
    {"xtc_probability": 1, "xtc_threshold": 0.08, "top_k": 4, "min_keep": 4},
    {"xtc_probability": 1, "xtc_threshold": 0.08, "temperature": 0},
    {"temperature": 0.9, "dynatemp_range": 0.6, "dynatemp_exponent": 2, "top_k": 10},
    {"repeat_penalty": 1.4, "repeat_last_n": 7, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 0.3, "dry_base": 1.2, "dry_allowed_length": 1, "dry_penalty_last_n": 12},
    {"temperature": 2, "top_p": 0.7, "presence_penalty": 1, "samplers": ["temperature", "top_p", "penalties"]},
    {"temperature": 0.5, "min_p": 0.1, "samplers": ["temperature", "min_p", "temperature"]},
    {"mirostat": 1, "mirostat_tau": 1.5, "mirostat_eta": 0.5, "top_k": 2},
    {"mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 0.5, "temperature": 1.3},
    {"adaptive_target": 0.2, "adaptive_decay": 0.5, "min_p": 0.02, "samplers": ["min_p", "adaptive_p"]},
]

library = ctypes.CDLL(sys.argv[1])


class Token(ctypes.Structure):
    _fields_ = (("id", c_int32), ("logit", c_float), ("p", c_float))


class Tokens(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.POINTER(Token)),
        ("size", c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


def make(name: str, *arguments: object) -> c_void_p:
    function = getattr(library, "llama_sampler_init_" + name)
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def chain(case: dict[str, Any]) -> list[c_void_p]:
    def real(key: str, default: float) -> c_float:
        return c_float(case.get(key, default))

    keep = c_size_t(case.get("min_keep", 0))
    if "mirostat" in case:
        tau, eta = real("mirostat_tau", 5), real("mirostat_eta", 0.1)
        last = make("mirostat", SIZE, 1, tau, eta, 100) if case["mirostat"] == 1 else make("mirostat_v2", 1, tau, eta)
        return [make("temp", real("temperature", 1)), last]
    penalties = real("repeat_penalty", 1), real("frequency_penalty", 0), real("presence_penalty", 0)
    reach = case.get("dry_allowed_length", 2), case.get("dry_penalty_last_n", 64)
    steps = {
        "penalties": make("penalties", SIZE, case.get("repeat_last_n", 64), *penalties),
        "dry": make("dry", None, real("dry_multiplier", 0), real("dry_base", 1.75), *reach, None, c_size_t(0)),
        "top_n_sigma": make("top_n_sigma", real("top_n_sigma", -1)),
        "top_k": make("top_k", case.get("top_k", 0)),
        "typ_p": make("typical", real("typical_p", 1), keep),
        "top_p": make("top_p", real("top_p", 1), keep),
        "min_p": make("min_p", real("min_p", 0), keep),
        "xtc": make("xtc", real("xtc_probability", 0), real("xtc_threshold", 0.1), keep, 1),
        "temperature": make(
            "temp_ext", real("temperature", 1), real("dynatemp_range", 0), real("dynatemp_exponent", 1)
        ),
        "adaptive_p": make("adaptive_p", real("adaptive_target", -1), real("adaptive_decay", 0.9), 1),
    }
    names = case.get("samplers", ORDER)
    return [steps[name] for name in names] + ([] if "adaptive_p" in names else [make("dist", 1)])


def record(case: dict[str, Any]) -> dict[str, Any]:
    samplers, draws = chain(case), []
    history = [random.randrange(3) for _ in range(30)]

    def accept(token: int) -> None:
        for sampler in samplers:
            library.llama_sampler_accept(sampler, token)

    for token in history:
        accept(token)
    for _ in range(4):
        logits = [round(random.gauss(0, 1.5), 3) for _ in range(SIZE)]
        tokens = Tokens((Token * SIZE)(*(Token(i, logit, 0) for i, logit in enumerate(logits))), SIZE, -1, False)
        for sampler in samplers:
            library.llama_sampler_apply(sampler, ctypes.byref(tokens))
        chances = {tokens.data[i].id: round(tokens.data[i].p, 5) for i in range(tokens.size)}
        chosen = tokens.data[tokens.selected].id
        accept(chosen)
        draws.append({"logits": logits, "chances": [chances.get(i, 0) for i in range(SIZE)], "chosen": chosen})
    return {"settings": case, "history": history, "draws": draws}


random.seed(1)
for each in CASES:
    sys.stdout.write(json.dumps(record(each), separators=(",", ":")) + "\n")
