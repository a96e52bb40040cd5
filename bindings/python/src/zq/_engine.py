"""A model in this process."""

import weakref
from collections.abc import Generator, Sequence
from typing import Self, TypedDict, Unpack, overload

from ._library import Name, OnProgress, forked, given, run, stream


class Message(TypedDict):
    role: str
    content: str


class Sampling(TypedDict, total=False):
    """An option that is left out is off, so by default the likeliest token is taken."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    raw: bool
    raw_reasoning: bool
    model_sampling: bool


def close(handle: int) -> None:
    if not forked():
        run({"do": "close", "model": handle})


class Engine:
    """A GGUF file, a checkpoint folder or a hub id, ready to run. Threads may share one.

    quantization is a mix such as "Q4_K_M" that a model in floats is rounded to first.
    truncate makes embed cut a text that is longer than the model reads, which is otherwise an error.
    """

    def __init__(
        self,
        model: Name,
        device: str = "auto",
        quantization: str | None = None,
        *,
        context: int | None = None,
        threads: int | None = None,
        kv_type: str | None = None,
        truncate: bool = False,
        progress: OnProgress = None,
    ) -> None:
        options = given({"context": context, "threads": threads, "kv_type": kv_type, "truncate": truncate})
        options |= given({"device": device, "quantization": quantization})
        self._handle: int = run({"do": "open", "name": model, "options": options}, progress)
        self._close = weakref.finalize(self, close, self._handle)

    def generate(self, prompt: str | Sequence[Message], **sampling: Unpack[Sampling]) -> str:
        """Answers a user's turn or a whole chat. With raw=True, or without a chat template, it continues the text."""
        return "".join(self.generate_stream(prompt, **sampling))

    def generate_stream(
        self, prompt: str | Sequence[Message], **sampling: Unpack[Sampling]
    ) -> Generator[str, None, None]:
        """Yields the answer in pieces. Closing or dropping the iterator stops the work."""
        options = given(sampling)
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        what = {"text": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
        yield from stream({"do": "generate", "model": self._handle, "options": options, **what})

    @overload
    def embed(self, text: str) -> list[float]: ...
    @overload
    def embed(self, text: list[str]) -> list[list[float]]: ...
    def embed(self, text: str | list[str]) -> list[float] | list[list[float]]:
        """Returns the embedding, of length 1, of a text or of each of several."""
        if not isinstance(text, str):
            return [self.embed(one) for one in text]
        return [float(value) for value in run({"do": "embed", "model": self._handle, "text": text})]

    def close(self) -> None:
        """Frees the model, as dropping the last reference does."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
