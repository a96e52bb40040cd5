"""Quantize, evaluate and run language models as GGUF."""

from ._engine import Engine, Message
from ._jobs import BenchRow, EvalResult, QuantizeResult, bench, evaluate, quantize
from ._library import Error, Progress, UsageError

ZenEngine = Engine

__all__ = [
    "BenchRow",
    "Engine",
    "Error",
    "EvalResult",
    "Message",
    "Progress",
    "QuantizeResult",
    "UsageError",
    "ZenEngine",
    "bench",
    "evaluate",
    "quantize",
]
