"""The chat page, in a browser. It is served by zq, behind a relay that can hold, break or script an answer."""

import http.server
import json
import queue
import random
import socket
import threading

import httpx
import pytest
from playwright.sync_api import expect

import checkpoints
from checkpoints import EMBEDDER
from programs import PROSE

KEY = "sésame"
CONTEXT = 256
# A scripted model goes on from the cue at the end. The second script fills the context.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"
    "{% if 'for ever' in messages[-1].content %}@more{% else %}@go{% endif %}"
)
SCRIPTS = [["@go", "Hello ", "**there**."], ["@more", *(f"tick{i} " for i in range(12))]]
DROP, END = object(), object()

expect.set_options(timeout=30_000)


class Relay(http.server.ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}/"
        self.client = httpx.Client(timeout=None)
        self.reachable, self.chats, self.script = True, [], None

    def take_over(self):
        """From now on, a chat gets no byte until the test puts one in the queue that this returns."""
        self.script = queue.Queue()
        return self.script

    def say(self, text, finish="stop"):
        script = self.take_over()
        for step in [{"content": text}, finish, END]:
            script.put(step)


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        relay, body = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if not relay.reachable:
            return
        if body:
            relay.chats.append(json.loads(body))
        if body and relay.script:
            self.play(relay.script)
            return
        headers = {"Authorization": self.headers.get("Authorization", "").encode("latin-1")}
        answer = relay.client.request(self.command, relay.upstream + self.path, content=body, headers=headers)
        self.send_response(answer.status_code)
        for name in answer.headers.keys() - {"transfer-encoding", "connection"}:
            self.send_header(name, answer.headers[name])
        self.end_headers()
        self.wfile.write(answer.content)

    do_POST = do_GET

    def play(self, script):
        """A step is a delta, a reason to finish, the bytes of an event, or a way to close the connection."""
        step = script.get()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        while step not in (DROP, END):
            choice = {"delta": step} if isinstance(step, dict) else {"delta": {}, "finish_reason": step}
            data = b"data: %s\n\n" % (step if isinstance(step, bytes) else json.dumps({"choices": [choice]}).encode())
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            step = script.get()
        if step is END:
            self.wfile.write(b"0\r\n\r\n")
        self.connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def folder(browser, zq, download, tmp_path_factory):
    """Two models that chat, and beside them what a release engineer's folder also has."""
    folder = tmp_path_factory.mktemp("models")
    first = checkpoints.scripted(folder / "first", TEMPLATE, *SCRIPTS)
    zq.convert(first, folder / "second.gguf")
    zq("imatrix", first, "-f", PROSE, "--chunks", 1, "--ctx", 32, "-o", folder / "a.imatrix.gguf")
    (folder / "embedder").symlink_to(download(EMBEDDER))
    return folder


@pytest.fixture(scope="module")
def servers(zq, folder):
    flags = ["--models-dir", folder, "--ctx", CONTEXT, "--threads", 1]
    with zq.serving(*flags) as unlocked, zq.serving(*flags, "--api-key", KEY) as locked:
        yield {"unlocked": unlocked, "locked": locked}


@pytest.fixture
def relay(servers):
    with Relay(servers["unlocked"]) as relay:
        relay.handle_error = lambda *_: None  # the browser hangs up whenever an answer is stopped
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def page(browser, relay):
    """The open page. It must throw nothing, keep its own security policy, and ask no other host for anything."""
    faults = []
    with browser.new_context(viewport={"width": 800, "height": 600}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(relay.url) or faults.append(request.url))
        page.goto(relay.url)
        expect(picker(page)).to_have_value("first")
        yield page
    assert not faults


def picker(page):
    return page.get_by_role("combobox", name="Model")


def box(page):
    return page.get_by_label("Message")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def answer(page):
    return page.locator(".answer").last


def note(page):
    return page.locator(".note").last


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def finish(page, text):
    send(page, text)
    expect(page.locator(".assistant").last).to_have_attribute("aria-busy", "false")


def begin(page, relay, text="Half an"):
    """Leaves an answer under way, and returns its script."""
    script = relay.take_over()
    send(page, "Hi")
    script.put({"content": text})
    expect(answer(page)).to_have_text(text)
    return script


def sent(relay):
    return [(message["role"], message["content"]) for message in relay.chats[-1]["messages"]]


def test_a_finished_answer_has_no_note_and_joins_the_history(page, relay):
    finish(page, "Hi")
    expect(answer(page).locator("strong")).to_have_text("there")
    expect(note(page)).to_be_hidden()
    finish(page, "Again")
    assert sent(relay) == [("user", "Hi"), ("assistant", "Hello **there**."), ("user", "Again")]


def test_an_answer_cut_by_the_context_says_so(page, relay):
    # Each digit is a token, and these leave room for a few more.
    question = "for ever"
    tokens = relay.client.post(f"{relay.upstream}/tokenize", json={"content": f"user:{question}@more"}).json()["tokens"]
    finish(page, question + "1" * (CONTEXT - len(tokens) - 4))
    expect(answer(page)).to_contain_text("tick0 tick1")
    expect(note(page)).to_contain_text("cut off")


def test_a_message_that_is_too_long_can_be_edited_and_does_not_spoil_the_chat(page, relay):
    long = "123456789 " * CONTEXT
    finish(page, long)
    expect(note(page)).to_contain_text("more than the model can read")
    button(page, "Edit message").click()
    expect(box(page)).to_have_value(long)
    finish(page, long)
    finish(page, "Short")
    assert sent(relay) == [("user", "Short")]


@pytest.mark.parametrize("how", ["button", "Escape"])
def test_a_stopped_answer_says_so(page, relay, how):
    begin(page, relay)
    if how == "button":
        button(page, "Stop").click()
    else:
        page.keyboard.press(how)
    expect(note(page)).to_contain_text("You stopped")
    expect(answer(page)).to_have_text("Half an")


def test_a_stop_before_any_answer_leaves_no_blank_turn(page, relay):
    relay.take_over()
    send(page, "One")
    button(page, "Stop").click()
    expect(note(page)).to_contain_text("You stopped")
    relay.script = None
    finish(page, "Two")
    assert sent(relay) == [("user", "One\n\nTwo")]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([DROP], "connection"),
        ([END], "connection"),
        ([b'{"error": {"message": "shutting down"}}', END], "shutting down"),
    ],
    ids=["broken", "closed early", "error"],
)
def test_a_dropped_answer_says_so_and_can_be_tried_again(page, relay, steps, words):
    script = begin(page, relay)
    for step in steps:
        script.put(step)
    expect(note(page)).to_contain_text(words)
    expect(answer(page)).to_have_text("Half an")
    relay.script = None
    button(page, "Try again").click()
    expect(page.locator(".answer")).to_have_text(["Hello there."])
    assert sent(relay) == [("user", "Hi")]


def test_a_silent_connection_counts_as_dropped(page, relay):
    page.clock.install()
    begin(page, relay)
    page.clock.fast_forward("01:01")
    expect(note(page)).to_contain_text("connection")


def test_a_lost_server_is_explained_and_can_be_tried_again(page, relay):
    relay.reachable = False
    finish(page, "Hi")
    expect(note(page)).to_contain_text("Check that zq serve is running")
    relay.reachable = True
    button(page, "Try again").click()
    expect(answer(page)).to_have_text("Hello there.")


def test_a_list_of_models_that_failed_can_be_tried_again(page):
    page.route("**/v1/models", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    button(page, "Try again").click()
    expect(picker(page)).to_have_value("first")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_text_typed_while_a_model_loads_is_kept(page, relay):
    script = relay.take_over()
    send(page, "First")
    expect(note(page)).to_contain_text("Waiting")
    page.keyboard.type("Next")
    page.keyboard.press("Enter")
    for step in [{"content": "Done."}, "stop", END]:
        script.put(step)
    expect(button(page, "Send")).to_be_enabled()
    expect(box(page)).to_have_value("Next")
    assert len(relay.chats) == 1


@pytest.mark.parametrize("width", [800, 360])
def test_a_double_click_sends_once_and_cancels_nothing(page, relay, width):
    page.set_viewport_size({"width": width, "height": 600})
    script = relay.take_over()
    box(page).fill("Hi")
    button(page, "Send").dblclick(delay=50)
    for step in [{"content": "Whole."}, "stop", END]:
        script.put(step)
    expect(page.locator(".answer")).to_have_text(["Whole."])
    expect(note(page)).to_be_hidden()
    assert len(relay.chats) == 1


def test_the_answer_stays_on_the_screen_until_the_reader_scrolls_away(page, relay):
    script = relay.take_over()
    send(page, "A line.\n" * 200)
    script.put({"content": "Start.\n\n"})
    expect(page.get_by_text("Start.")).to_be_in_viewport(ratio=1)
    script.put({"content": "More.\n\n" * 50 + "Middle.\n\n"})
    expect(page.get_by_text("Middle.")).to_be_in_viewport(ratio=1)

    page.mouse.move(400, 300)
    page.mouse.wheel(0, -2000)
    expect(button(page, "↓ Latest")).to_be_visible()
    script.put({"content": "End."})
    expect(page.get_by_text("End.")).to_be_attached()
    expect(page.get_by_text("End.")).not_to_be_in_viewport()
    button(page, "↓ Latest").click()
    expect(page.get_by_text("End.")).to_be_in_viewport()


def test_a_reload_keeps_the_chat_the_draft_and_the_model(page, relay):
    picker(page).select_option("second")
    finish(page, "One")
    begin(page, relay)
    box(page).fill("Draft")
    page.reload()
    expect(page.locator(".answer")).to_have_text(["Hello there.", "Half an"])
    expect(note(page)).to_contain_text("interrupted")
    expect(box(page)).to_have_value("Draft")
    expect(picker(page)).to_have_value("second")
    relay.script = None
    finish(page, "Two")
    assert [text for _, text in sent(relay)] == ["One", "Hello **there**.", "Hi", "Half an", "Two"]


def test_a_new_chat_ends_the_answer_and_can_be_undone(page, relay):
    begin(page, relay)
    button(page, "New chat").click()
    expect(page.locator(".answer")).to_have_count(0)
    button(page, "Bring back the last chat").click()
    expect(answer(page)).to_have_text("Half an")
    expect(note(page)).to_contain_text("You stopped")


def test_the_picker_offers_only_models_that_chat(page):
    expect(page.get_by_role("option")).to_have_text(["first", "second"])


def test_the_key_is_asked_for_in_plain_words_and_leaves_the_picker_alone(page, relay, servers):
    def enter(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    picker(page).select_option("second")
    relay.upstream = servers["locked"]
    finish(page, "Hi")
    expect(page.get_by_role("status")).to_contain_text("This server asks for a key")
    enter("wrong ☃")
    expect(page.get_by_role("status")).to_contain_text("not accepted")
    expect(page.locator("body")).not_to_contain_text("bearer", use_inner_text=True)
    enter(KEY)
    expect(answer(page)).to_have_text("Hello there.")

    button(page, "Key").click()
    enter(KEY)
    expect(page.get_by_label("API key")).to_be_hidden()
    expect(picker(page)).to_have_value("second")
    assert relay.chats[-1]["model"] == "second"


MARKDOWN = {
    "# Title\ntext\n\n---": "<h2>Title</h2><p>text</p><hr>",
    "*a* **b** ***c*** ~~d~~ _e_": (
        "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del> <em>e</em></p>"
    ),
    "**a *b* c** and *a **b** c*": "<p><strong>a <em>b</em> c</strong> and <em>a <strong>b</strong> c</em></p>",
    r"snake_case_name, 2 * 3 * 4, 2*3*4, \*, **open": "<p>snake_case_name, 2 * 3 * 4, 2*3*4, *, **open</p>",
    "`a *b*` and `` ` `` and `": "<p><code>a *b*</code> and <code>`</code> and `</p>",
    "3. a\n   - b\n\n4. c\n\nd": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "a | b\n--|--:\n`1\\|` | 2": (
        "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
        "<tbody><tr><td><code>1|</code></td><td>2</td></tr></tbody></table></div>"
    ),
    "[*a*](https://example.org/(x)) (https://example.org/a_b).": (
        '<p><a href="https://example.org/(x)"><em>a</em></a> '
        '(<a href="https://example.org/a_b">https://example.org/a_b</a>).</p>'
    ),
}
STRUCTURE = """(node) => {
  const copy = node.cloneNode(true);
  for (const each of copy.querySelectorAll("*")) {
    for (const name of each.getAttributeNames()) if (name !== "href" && name !== "start") each.removeAttribute(name);
  }
  return copy.innerHTML;
}"""


def test_markdown_is_rendered(page, relay):
    for text, wanted in MARKDOWN.items():
        relay.say(text)
        finish(page, "Hi")
        assert answer(page).evaluate(STRUCTURE) == wanted


def test_code_is_rendered_while_it_arrives_and_can_be_copied(page, relay):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    code = "if a < b:\n\n    print('**<b>**')  # ```"
    script = relay.take_over()
    send(page, "Hi")
    script.put({"content": f"1. Run:\n   ```python\n   {code.replace(chr(10), chr(10) + '   ')}"})
    expect(page.locator("li figcaption")).to_contain_text("python")
    assert page.locator("pre").text_content() == code
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == code


def test_text_never_becomes_markup(page, relay):
    text = "<img src=x onerror=alert(1)> <script>alert(2)</script> [a](javascript:alert(3)) [b](data:text/html,c) &lt;"
    script = relay.take_over()
    for step in [{"reasoning_content": text}, {"content": f"{text}\n\n![c]({relay.url}seen)"}, "stop", END]:
        script.put(step)
    finish(page, f"**{text}**")
    for _ in range(2):
        expect(page.locator(".user")).to_have_text(f"**{text}**")
        expect(page.locator(".reasoning")).to_have_text(text)
        expect(answer(page).locator("p").first).to_have_text(text)
        expect(page.locator("#log :is(img, script)")).to_have_count(0)
        expect(page.locator("#log a")).to_have_attribute("href", f"{relay.url}seen")
        page.reload()


def test_any_text_renders_the_same_in_pieces_and_keeps_its_words(page):
    marks = [
        "*",
        "**",
        "_",
        "~~",
        "`",
        "```",
        "\n",
        "\n\n",
        "  ",
        " ",
        "- ",
        "> ",
        "# ",
        "|",
        "|-|",
        "[",
        "]",
        "\\",
        "\t",
    ]
    source = random.Random(1)
    texts = ["".join(source.choices([*marks, "Q", "Q"], k=40)) for _ in range(300)]
    # Each of these would hang or overflow a careless parser.
    long = [unit * 30_000 + "Q" for unit in ["> ", "- ", "*a ", "[", "[a](", "` `` ", "a|", "**_", " "]]
    check = """([texts, step]) => texts.filter((text) => {
      const [whole, pieces] = [0, 1].map(() => new MarkdownView(document.createElement("div")));
      whole.show(text);
      for (let end = 0; end < text.length + step; end += step) pieces.show(text.slice(0, end));
      const count = (within) => within.split("Q").length;
      return !whole.container.isEqualNode(pieces.container) || count(whole.container.textContent) !== count(text);
    }).map((text) => text.slice(0, 200))"""
    assert page.evaluate(check, [texts, 1]) == []
    assert page.evaluate(check, [long, 10**6]) == []


def test_nothing_is_wider_than_a_phone_and_dark_mode_is_dark(page, relay):
    page.set_viewport_size({"width": 320, "height": 560})
    page.emulate_media(color_scheme="dark")
    wide = "wide" * 60
    relay.say(f"{wide}\n\n```\n{wide}\n```\n\n| {wide} | b |\n|-|-|\n| c | d |")
    finish(page, wide)
    for selector in ["html", "main"]:
        assert page.locator(selector).evaluate("(node) => node.scrollWidth <= node.clientWidth")
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    colour = page.evaluate(r"getComputedStyle(document.body).backgroundColor.match(/\d+/g).map(Number)")
    assert max(colour) < 64
