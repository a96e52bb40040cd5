"""Runs the programs under comparison: zq, its probe and llama.cpp."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
PROSE = ROOT / "internal/text/corpus/text/calibration/prose.txt"
TIMEOUT_SECONDS = 900


def run(*command: object, stdin: bytes = b"", cwd: Path | None = None, **env: str) -> tuple[bytes, str]:
    """Returns standard output and the log. The caller's settings for zq and llama.cpp are left out."""
    words = [str(word) for word in command]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("ZQ_", "ZEN_", "LLAMA_ARG_"))}
    done = subprocess.run(
        words, input=stdin, capture_output=True, cwd=cwd, env=inherited | env, timeout=TIMEOUT_SECONDS, check=False
    )
    log = done.stderr.decode(errors="replace")
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} exited with {done.returncode}:\n{log[-3000:]}")
    return done.stdout, log


@dataclass(frozen=True)
class Zq:
    path: Path

    def __call__(self, *arguments: object, stdin: bytes = b"", cwd: Path | None = None) -> Any:
        """Runs a command and returns its JSON result."""
        return json.loads(run(self.path, *arguments, "--json", stdin=stdin, cwd=cwd)[0])

    @contextlib.contextmanager
    def serving(self, *arguments: object) -> Iterator[str]:
        """Gives a server's URL, and sees that it ends well."""
        command = [str(word) for word in (self.path, "serve", "--port", 0, "--json", "--quiet", *arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout
                yield json.loads(server.stdout.readline())["url"]
            finally:
                server.terminate()
        assert server.returncode == 0

    def complete(self, model: Path, prompt: str, tokens: int) -> Any:
        return self("run", model, "--raw", "-p", prompt, "--max-tokens", tokens, "--temperature", 0)

    def quantize(self, model: Path, mix: str, output: Path, imatrix: Path | None = None) -> Path:
        importance = ["--imatrix", imatrix] if imatrix else ["--no-calibration"]
        self("quantize", model, "--type", mix, "--method", "rtn", "--no-eval", "-o", output, *importance)
        return output

    def convert(self, model: Path, output: Path) -> Path:
        self("convert", model, "--type", "f32", "-o", output)
        return output


@dataclass(frozen=True)
class Probe:
    path: Path

    def levels(self) -> list[str]:
        return run(self.path, "levels")[0].decode().split()

    def sweep(self, model: Path, level: str, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Returns [tokens][vocabulary], computed as calibration and evaluation do."""
        return self._floats(np.array(tokens, "<i4").tobytes(), "sweep", model, level).reshape(len(tokens), -1)

    def session(self, model: Path, level: str, tokens: Sequence[int], last: int) -> NDArray[np.float32]:
        """Returns [last][vocabulary], computed as generation does: a prompt, then token by token."""
        prompt = len(tokens) - last + 1
        return self._floats(np.array(tokens, "<i4").tobytes(), "session", model, level, prompt).reshape(last, -1)

    def see(self, model: Path, images: Sequence[Path], question: str) -> tuple[list[int], Any, Any]:
        """Returns a prompt, with -1 for each soft token, and its last logits from a sweep and from a session."""
        data = run(self.path, "see", model, *images, stdin=question.encode())[0]
        count = int(np.frombuffer(data, "<i4", 1)[0])
        logits = np.frombuffer(data, np.float32, offset=4 + 4 * count).reshape(2, 6, -1)
        return np.frombuffer(data, "<i4", count, 4).clip(-1).tolist(), logits[0], logits[1]

    def pixels(self, image: Path) -> NDArray[np.uint8]:
        return np.frombuffer(run(self.path, "pixels", image)[0], np.uint8)

    def decode(self, kind: str, blocks: bytes) -> NDArray[np.float32]:
        return self._floats(blocks, "decode", kind)

    def encode(self, kind: str, values: NDArray[np.float32]) -> bytes:
        return run(self.path, "encode", kind, stdin=values.tobytes())[0]

    def chat(self, jobs: Sequence[object]) -> list[Any]:
        """Returns the results for some templates and their cases, as probe/chat.go describes them."""
        lines = "".join(json.dumps(job) + "\n" for job in jobs)
        return [json.loads(line) for line in run(self.path, "chat", stdin=lines.encode())[0].splitlines()]

    def _floats(self, stdin: bytes, *arguments: object) -> NDArray[np.float32]:
        return np.frombuffer(run(self.path, *arguments, stdin=stdin)[0], np.float32)


@dataclass(frozen=True)
class Llama:
    folder: Path

    def complete(self, model: Path, prompt: str, tokens: int) -> str:
        """Returns the greedy continuation, which ends in "[end of text]" after a stop token."""
        flags = ["--temp", "0", "-c", "256", "-no-cnv", "--no-display-prompt", "--no-warmup", "--fit", "off"]
        output, _ = self._report("llama-completion", r"eval time", "-m", model, "-p", prompt, "-n", tokens, *flags)
        return output.strip()

    def see(self, model: Path, tower: Path, image: Path, question: str, tokens: int, *more: object) -> str:
        """Returns the greedy answer to a question about an image."""
        flags = ["-n", tokens, "--temp", 0, "-c", 2048, "--jinja", "--no-warmup", "--fit", "off", *more]
        command = ["-m", model, "--mmproj", tower, "--image", image, "-p", question, *flags]
        return run(self.folder / "llama-mtmd-cli", *command)[0].decode(errors="replace").strip()

    def quantize(self, model: Path, mix: str, output: Path, imatrix: Path | None = None) -> Path:
        run(self.folder / "llama-quantize", *(["--imatrix", imatrix] if imatrix else []), model, output, mix)
        return output

    def imatrix(self, model: Path, *arguments: object) -> None:
        run(self.folder / "llama-imatrix", "-m", model, "--no-ppl", "--fit", "off", *arguments)

    def perplexity(self, model: Path, text: Path, context: int, chunks: int) -> float:
        flags = ["-c", context, "-b", context, "--chunks", chunks, "--no-warmup", "--fit", "off"]
        _, found = self._report("llama-perplexity", r"PPL = ([0-9.]+) \+/-", "-m", model, "-f", text, *flags)
        return float(found[1])

    def log_probabilities(
        self, model: Path, text: Path, context: int, scratch: Path, *more: object
    ) -> tuple[list[int], NDArray[np.float32]]:
        """Returns the tokens of a text's first chunk, and the predictions for its second half."""
        flags = ["-c", context, "-b", context, "--chunks", 1, "--no-warmup", "--fit", "off"]
        flags += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "--save-all-logits", scratch / "logits"]
        run(self.folder / "llama-perplexity", "-m", model, "-f", text, *flags, *more)
        data = (scratch / "logits").read_bytes()
        vocabulary = int(np.frombuffer(data, "<i4", 3, 8)[1])
        row = np.dtype([("scale", "<f4"), ("least", "<f4"), ("codes", "<u2", vocabulary + vocabulary % 2)])
        rows = np.frombuffer(data, row, offset=20 + 4 * context)
        values = rows["scale"][:, None] * rows["codes"][:, :vocabulary] + rows["least"][:, None]
        return np.frombuffer(data, "<i4", context, 20).tolist(), values

    def hellaswag(self, model: Path, tasks: Path, count: int) -> float:
        flags = ["--hellaswag", "--hellaswag-tasks", count, "-c", 1024, "--no-warmup", "--fit", "off"]
        _, found = self._report("llama-perplexity", rf"\n{count}\t([0-9.]+)", "-m", model, "-f", tasks, *flags)
        return float(found[1]) / 100

    def embed(self, model: Path, text: str, *flags: object) -> Any:
        command = ["-m", model, "-p", text, "--embd-output-format", "array", "--no-warmup", "--fit", "off", *flags]
        output, _ = self._report("llama-embedding", r"\]\]", *command)
        return np.array(json.loads(output))[0]

    def rank(self, model: Path, query: str, text: str) -> float:
        """llama-embedding prints a whole row for a score, and all after the first is stray memory, NaN included."""
        command = ["-m", model, "-p", f"{query}\t{text}", "--embd-output-format", "array", "--embd-normalize", -1]
        _, found = self._report("llama-embedding", r"\[\[([^,\]]+).*\]\]", *command, "--no-warmup", "--fit", "off")
        return float(found[1])

    def _report(self, program: str, ending: str, *arguments: object) -> tuple[str, re.Match[str]]:
        """Returns standard output, and the match of ending in that or in the log.

        llama.cpp prints from a thread that it does not wait for, so on a busy machine a run can succeed and lose
        its last lines. Only such a run is repeated.
        """
        for _ in range(5):
            output, log = run(self.folder / program, *arguments)
            if found := re.search(ending, log + output.decode(errors="replace")):
                return output.decode(errors="replace"), found
        raise RuntimeError(f"{program} did not print {ending!r}:\n{log[-3000:]}")
