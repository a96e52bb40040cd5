"""zq run, in a pseudo-terminal, on a trained model."""

import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time

import pytest

PROMPT = "\x1b[?2004h> "
PATIENCE_SECONDS = 120


class Chat:
    def __init__(self, command):
        self.keys, self.screen = pty.openpty()
        fcntl.ioctl(self.screen, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        self.usual, self.unread, self.all = termios.tcgetattr(self.screen), b"", b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            stdin=self.screen,
            stdout=self.screen,
            stderr=self.screen,
            env={"TERM": "xterm", "PATH": os.environ["PATH"]},
        )
        self.until(PROMPT)

    def type(self, keys):
        data = keys.encode()
        while data:
            data = data[os.write(self.keys, data) :]

    def until(self, text):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while text.encode() not in self.unread:
            assert select.select([self.keys], [], [], max(deadline - time.monotonic(), 0))[0], self.unread
            data = os.read(self.keys, 65536)
            self.unread, self.all = self.unread + data, self.all + data
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def say(self, keys):
        self.type(keys)
        return self.until(PROMPT)

    def reply(self, keys):
        """Returns the answer of a chat with --json, and forgets the conversation."""
        answer = json.loads(re.search(r'\{"text".*\}', self.say(keys))[0])
        self.say("/reset\r")
        return answer


@pytest.fixture(scope="module")
def model(zq, download, tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "model.gguf"
    zq("convert", download("HuggingFaceTB/SmolLM2-135M-Instruct"), "--type", "q8_0", "-o", path)
    return path


@pytest.fixture
def start(zq, model):
    chats = []

    def begin(*flags):
        chats.append(Chat([zq.path, "run", model, "-t", 1, "--temp", 0, *flags]))
        return chats[-1]

    yield begin
    for chat in chats:
        chat.process.kill()
        chat.process.wait()


def test_edited_recalled_and_pasted_turns_equal_the_same_prompt(zq, model, start):
    def expected(prompt):
        return zq("run", model, "-t", 1, "--temp", 0, "-n", 4, "-p", prompt)

    chat = start("-n", 4, "--json")
    assert b"NVIDIA" not in chat.all
    fruit = expected("Name a fruit.")
    assert chat.reply("a fruit?\x7f.\x01Name \r") == fruit
    assert chat.reply("\x1b[A\x1b[A\r") == fruit
    chat.say("never mind\x03")
    code = expected("Explain:\ndef f():\n\treturn 1")
    assert chat.reply("Explain:\x1b[200~\rdef f():\r\treturn 1\x1b[201~\r") == code
    assert chat.reply("Explain:\rdef f():\r\treturn 1\r") == code
    chat.type("One\\\r")
    chat.until(". ")
    assert chat.reply("Two\r") == expected("One\nTwo")
    assert "/reset" in chat.say("/help\r")
    assert "is no command" in chat.say("/rest\r")
    chat.type("\x04")
    assert chat.process.wait(PATIENCE_SECONDS) == 0
    assert termios.tcgetattr(chat.screen) == chat.usual


def test_ctrl_c_stops_only_the_answer(start):
    chat = start()
    chat.type("Write a long story about a lighthouse.\r")
    chat.until("\x1b[?2004l")
    chat.until(" the ")
    assert re.search(r"\[stopped after \d+ tokens, [\d.]+ tokens a second", chat.say("\x03"))
    assert "Ctrl-C again" in chat.say("\x03")
    assert re.search(r"Paris.*\[\d+ tokens, [\d.]+ tokens a second", chat.say("Stop. The capital of France?\r"), re.S)
    chat.process.terminate()
    assert chat.process.wait(PATIENCE_SECONDS) == 1
    assert termios.tcgetattr(chat.screen) == chat.usual
