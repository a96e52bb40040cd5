"""Vision towers and images, against transformers, Pillow, llama.cpp's mtmd and the clients' SDKs."""

import base64
import functools
import json
import shutil

import anthropic
import gguf
import numpy as np
import ollama
import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps
from playwright.sync_api import expect

import towers
from programs import run

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FEW_TOKENS = ["--image-min-tokens", 8, "--image-max-tokens", 70]
QUESTION = "What is in these pictures, and how do they differ?"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda name: towers.save(name, tmp_path_factory.mktemp("seeing")))


def saved(image, path, **settings):
    image.save(path, **settings)
    return path


def assert_same_logits(probe, model, folder, images, inputs, question=QUESTION):
    tokens, swept, stepped = probe.see(model, images, question)
    original = towers.load(folder)
    ids = inputs["input_ids"][0]
    assert tokens == torch.where(ids == original.config.image_token_id, -1, ids).tolist()
    with torch.no_grad():
        wanted = original(**inputs, logits_to_keep=len(swept)).logits[0].numpy()
    np.testing.assert_allclose(swept, wanted, atol=1e-3, rtol=0)
    np.testing.assert_array_equal(stepped, swept)


@pytest.mark.parametrize("name", towers.FAMILIES)
def test_logits_are_those_of_transformers(zq, probe, seeing, tmp_path, name):
    # The prompt is longer than one step, and the sizes are scaled up, scaled down and left alone.
    # None loses far more rows than columns: there Pillow 13 resizes down first, unlike earlier ones and torchvision.
    sizes = [(333, 210), (37, 61), (96, 128), (400, 9), (150, 150), (170, 220), (260, 200), (210, 150)]
    images = [saved(towers.draw(*size, seed), tmp_path / f"{seed}.png") for seed, size in enumerate(sizes)]
    model = zq.convert(seeing(name), tmp_path / "model.gguf")
    assert_same_logits(probe, model, seeing(name), images, towers.inputs(name, seeing(name), images, QUESTION))


# The overview of idefics3 is always resized. An image's tokens are causal in the dense Gemma 4, which llama.cpp
# allows only at the widths of E2B and E4B.
@pytest.mark.parametrize("name", sorted(towers.FAMILIES.keys() - {"idefics3", "gemma4"}))
def test_llama_cpp_makes_the_same_answer_of_our_files(zq, llama, seeing, tmp_path, name):
    # At these sizes neither side resizes, which llama.cpp does with another filter.
    size = {"gemma3": (224, 224), "qwen3_5": (96, 128)}.get(name, (240, 168))
    image = saved(towers.draw(*size), tmp_path / "image.png")
    model = zq.convert(seeing(name), tmp_path / "model.gguf")
    ours = zq("run", model, "--image", image, "-p", "Look.", "-n", 6, "--temperature", 0, "--raw-reasoning")
    assert llama.see(model, tmp_path / "mmproj-model.gguf", image, "Look.", 6, *FEW_TOKENS) == ours["text"].strip()


def encodings(image, folder):
    exif = Image.Exif()
    for orientation in range(1, 9):
        exif[0x112] = orientation
        yield saved(image, folder / f"{orientation}.png", exif=exif), 0
    exif[0x112] = 6
    for subsampling in range(3):
        yield saved(image, folder / f"{subsampling}.jpg", exif=exif, subsampling=subsampling), 0.6
    yield saved(image, folder / "progressive.jpg", progressive=True), 0.6
    yield saved(image.convert("L"), folder / "grey.jpg"), 0.6
    yield saved(image.convert("CMYK"), folder / "cmyk.jpg"), 0.6
    yield saved(image.convert("P"), folder / "palette.png"), 0
    yield saved(image, folder / "lossless.webp", lossless=True, exif=exif), 0
    yield saved(image, folder / "lossy.webp", exif=exif), 0.8
    faded = image.copy()
    faded.putalpha(image.getchannel("R"))
    yield saved(faded, folder / "faded.png"), 0.6
    yield saved(faded, folder / "faded.webp"), 0.8


def test_pixels_are_those_of_pillow(probe, tmp_path):
    for path, tolerance in encodings(towers.draw(75, 43), tmp_path):
        upright = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
        wanted = np.array(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright))[..., :3]
        got = probe.pixels(path).reshape(3, *wanted.shape[:2]).transpose(1, 2, 0)
        assert np.abs(got.astype(int) - wanted).mean() <= tolerance, path.name


def red_disc(path):
    image = Image.new("RGB", (300, 300), "white")
    ImageDraw.Draw(image).circle((150, 150), 110, "red")
    return saved(image, path)


@pytest.fixture(scope="module")
def trained(zq, download, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return zq.convert(download(SMOL_VLM), folder / "model.gguf"), folder / "mmproj-model.gguf"


def test_a_trained_model_sees_in_both_runtimes(zq, llama, trained, tmp_path):
    image, question = red_disc(tmp_path / "disc.png"), "What color is the circle?"
    flags = ["--image", image, "-p", question, "-n", 12, "--temperature", 0, "--image-max-tokens", 64]
    assert "red" in zq("run", trained[0], *flags)["text"].lower()
    small = tmp_path / "mmproj-small.gguf"
    zq("edit", trained[1], "-o", small, "--set", "clip.vision.preproc_image_size=512")
    assert "red" in llama.see(trained[0], small, image, question, 12).lower()


@pytest.mark.slow
def test_a_trained_model_has_the_logits_of_transformers(probe, download, trained, tmp_path):
    image = saved(towers.draw(640, 300), tmp_path / "image.png")
    processor = transformers.AutoProcessor.from_pretrained(download(SMOL_VLM))
    content = [{"type": "image", "path": str(image)}, {"type": "text", "text": QUESTION}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    assert_same_logits(probe, trained[0], download(SMOL_VLM), [image], inputs)


@pytest.fixture(scope="module")
def server(zq, seeing):
    with zq.serving(seeing("qwen3_5"), "--ollama-compat") as url:
        yield url


def test_each_client_gets_the_answer_of_run(zq, seeing, server, tmp_path):
    image = saved(towers.draw(200, 170), tmp_path / "image.webp")
    data, name = base64.b64encode(image.read_bytes()).decode(), seeing("qwen3_5").name
    flags = ["-p", QUESTION, "-n", 8, "--temperature", 0, "--raw-reasoning"]
    wanted = zq("run", seeing("qwen3_5"), "--image", image, *flags)
    assert wanted["text"] != zq("run", seeing("qwen3_5"), "--image", red_disc(tmp_path / "disc.png"), *flags)["text"]

    def ask(image_part, text_type="text"):
        return [{"role": "user", "content": [image_part, {"type": text_type, "text": QUESTION}]}]

    client, url = openai.OpenAI(base_url=f"{server}/v1", api_key="none"), f"data:image/webp;base64,{data}"
    chat = client.chat.completions.create(
        model=name, messages=ask({"type": "image_url", "image_url": {"url": url}}), max_tokens=8, temperature=0
    )
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (wanted["text"], wanted["prompt_tokens"])
    part = {"type": "input_image", "image_url": url, "detail": "auto"}
    response = client.responses.create(model=name, input=ask(part, "input_text"), max_output_tokens=8, temperature=0)
    assert response.output_text == wanted["text"]
    assert response.usage.input_tokens_details.cached_tokens >= 64

    messages = ask({"type": "image", "source": {"type": "base64", "media_type": "image/webp", "data": data}})
    claude = anthropic.Anthropic(base_url=server, api_key="none").messages
    answer = claude.create(model=name, messages=messages, max_tokens=8, extra_body={"temperature": 0})
    assert answer.content[0].text == wanted["text"]
    assert claude.count_tokens(model=name, messages=messages).input_tokens == wanted["prompt_tokens"]

    local, options = ollama.Client(server), {"temperature": 0, "num_predict": 8, "repeat_penalty": 1}
    message = {"role": "user", "content": QUESTION, "images": [image]}
    assert local.chat(name, [message], options=options).message.content == wanted["text"]
    assert local.generate(name, QUESTION, images=[image], options=options).response == wanted["text"]
    assert "vision" in local.show(name).capabilities


def test_the_chat_page_sends_and_keeps_images(browser, server, tmp_path):
    page = browser.new_page()
    page.goto(server)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 2400, 3), np.uint8))
    (tmp_path / "notes.png").write_text("no image")
    files = [red_disc(tmp_path / "disc.png"), saved(noise, tmp_path / "large.png"), tmp_path / "notes.png"]
    page.locator("#files").set_input_files([*files, files[0]])
    expect(page.get_by_role("alert")).to_contain_text("notes.png is no image")
    page.get_by_role("button", name="Remove image 3").click()
    page.get_by_role("textbox", name="Message").fill(QUESTION)
    with page.expect_response("**/chat/completions", timeout=60_000) as sent:
        page.get_by_role("button", name="Send").click()
    assert sent.value.ok
    parts = sent.value.request.post_data_json["messages"][0]["content"]
    assert [part["image_url"]["url"][:15] for part in parts[:2]] == ["data:image/png;", "data:image/jpeg"]
    assert parts[2:] == [{"type": "text", "text": QUESTION}]
    page.reload()
    expect(page.locator(".user img")).to_have_count(2)
    page.close()


def conversations(folder, seeds):
    """Writes a data set in the three common forms."""
    rows = []
    for seed in seeds:
        name = saved(towers.draw(120 + 9 * (seed % 7), 130, seed), folder / f"{seed}.png").name
        answer = f"There are some discs on a slope of colours, and this is picture number {seed} of them."
        parts = [{"type": "image"} | ({"path": name} if seed % 3 else {}), {"type": "text", "text": QUESTION}]
        row = {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]}
        if seed % 3 == 2:
            turns = [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": answer}]
            row = {"image": name, "conversations": turns}
        rows.append(row | ({} if seed % 3 else {"images": [name]}))
    path = folder / f"from-{seeds[0]}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_calibrating_on_images_loses_less_on_images(zq, seeing, tmp_path, name):
    given, held_out = conversations(tmp_path, range(12)), conversations(tmp_path, range(20, 23))
    own = zq("quantize", seeing(name), "--type", "Q4_0", "--calibration", given, "--no-eval", cwd=tmp_path)
    assert (tmp_path / own["mmproj"]).exists()
    plain = zq.quantize(seeing(name), "Q4_0", tmp_path / "plain.gguf")
    rows = zq("eval", tmp_path / own["output"], plain, "--base", seeing(name), "-f", held_out)["results"]
    assert 0 < rows[0]["kld_mean"] < rows[1]["kld_mean"]


def test_a_release_has_the_tower_and_follows_its_images(zq, seeing, tmp_path):
    given, held_out = conversations(tmp_path, range(12)), conversations(tmp_path, range(20, 23))
    out, source = tmp_path / "out", shutil.copytree(seeing("qwen3_5"), tmp_path / "source")
    # A release must end its answers, and random weights do that only with many tokens to choose from.
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, *range(440, 500)]}))
    flags = ["-o", out, "--types", "Q5_K_M", "--calibration", given, "-f", held_out, "--name", "m", "--license", "mit"]
    first = zq("release", source, *flags)["quants"][0]
    assert "--mmproj mmproj-m-F16.gguf" in (out / "README.md").read_text()
    assert "mmproj-m-F16.gguf" in (out / "SHA256SUMS").read_text()
    assert zq("run", first["path"], "--image", tmp_path / "0.png", "-p", "Look.", "-n", 2)["prompt_tokens"] > 50
    assert zq("release", source, *flags)["quants"][0]["reused"]
    red_disc(tmp_path / "0.png")
    assert not zq("release", source, *flags)["quants"][0]["reused"]


@pytest.mark.parametrize("name", ["idefics3", "gemma4", "qwen3_5"])
def test_error_feedback_loses_less_of_a_tower(zq, llama, seeing, tmp_path, name):
    flags = [seeing(name), "--only-mmproj", "--type", "Q4_0"]
    plain = zq("quantize", *flags, "--method", "rtn", "-o", tmp_path / "plain.gguf")
    fed = zq("quantize", *flags, "-o", tmp_path / "fed.gguf")
    assert fed["method"] == "gptq"
    assert plain["eval"]["cosine_mean"] < fed["eval"]["cosine_mean"] < 1
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(fed["output"]).tensors}
    assert (types["v.blk.1.ffn_down.weight"], types["v.patch_embd.weight"]) == ("Q4_0", "F32")
    model = zq.convert(seeing(name), tmp_path / "model.gguf")
    assert llama.see(model, fed["output"], red_disc(tmp_path / "disc.png"), "Look.", 2, *FEW_TOKENS)


def test_a_tower_of_another_model_is_not_taken(zq, seeing, tmp_path):
    model = zq.convert(seeing("gemma3"), tmp_path / "model.gguf")
    zq.convert(seeing("gemma4"), tmp_path / "other.gguf")
    (tmp_path / "mmproj-model.gguf").unlink()
    with pytest.raises(RuntimeError, match=r"takes no images.*--mmproj"):
        run(zq.path, "run", model, "--image", red_disc(tmp_path / "disc.png"), "-p", "Look.")
