"""The jobs. Each takes any further field of its Go options, in snake case, and returns what --json prints.

The result types name only the main keys.
"""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict, cast

from ._library import Name, OnProgress, given, run


class QuantizeResult(TypedDict):
    output: str
    bytes: int
    eval: dict[str, Any] | None


class EvalResult(TypedDict):
    ppl: float
    base_ppl: float | None
    kld_mean: float | None
    kld_stderr: float | None
    kld_p99: float | None
    top1_agreement: float | None
    tokens: int
    results: list[dict[str, Any]]
    verdict: NotRequired[str]
    failures: NotRequired[list[str]]


class BenchRow(TypedDict):
    n_prompt: int
    n_gen: int
    n_depth: int
    avg_ts: float
    stddev_ts: float
    ratio: NotRequired[float]
    verdict: NotRequired[str]


def quantize(
    model: Name,
    output: Name | None = None,
    *,
    type: str | None = None,
    method: str | None = None,
    calibration: Name | None = None,
    imatrix: Name | None = None,
    chunks: int | None = None,
    progress: OnProgress = None,
    **options: object,
) -> QuantizeResult:
    """Calibrates, quantizes, and checks the file against the original."""
    options |= {"output": output, "type": type, "method": method}
    options |= {"calibration": calibration, "imatrix": imatrix, "chunks": chunks}
    return cast(QuantizeResult, run({"do": "quantize", "name": model, "options": given(options)}, progress))


def evaluate(
    model: Name,
    base: Name | None = None,
    *,
    text: Name | None = None,
    context: int | None = None,
    chunks: int | None = None,
    max_kld: float | None = None,
    progress: OnProgress = None,
    **options: object,
) -> EvalResult:
    """Measures perplexity on the file text, and KL divergence from a base. A failed gate is a verdict, not an error."""
    options |= {"base": base, "text": text, "context": context, "chunks": chunks, "max_kld": max_kld}
    return cast(EvalResult, run({"do": "evaluate", "name": model, "options": given(options)}, progress))


def bench(
    model: Name = "",
    *,
    prompts: Sequence[int] | None = None,
    decodes: Sequence[int] | None = None,
    repetitions: int | None = None,
    peer: Name | None = None,
    progress: OnProgress = None,
    **options: object,
) -> list[BenchRow]:
    """Measures tokens a second at each prompt length and each decode length."""
    options |= {"prompts": prompts, "decodes": decodes, "repetitions": repetitions, "peer": peer}
    return cast(list[BenchRow], run({"do": "bench", "name": model, "options": given(options)}, progress))
