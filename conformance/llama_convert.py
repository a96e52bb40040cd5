"""Runs llama.cpp's converter on several checkpoints in one process: llama_convert.py SOURCE FOLDER...

For a folder named "fused", it fuses QKV, and for Qwen3.5 also the experts' gate and up matrices.
For one named "mtp", it converts only the MTP head.
"""

import importlib
import json
import sys
from pathlib import Path


def main(source: str, *folders: str) -> None:
    sys.path[:0] = [source, str(Path(source) / "gguf-py")]
    converter = importlib.import_module("convert_hf_to_gguf")
    base = importlib.import_module("conversion.base")
    # It knows a tokenizer by a hash, which a test's own is not among.
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    base.TextModel._set_vocab_glm = base.TextModel._set_vocab_gpt2
    importlib.import_module("conversion.gemma").Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2
    # transformers would add its defaults for experts, and the converter would then take every Nemotron to have some.
    base.ModelBase.load_hparams = staticmethod(
        lambda folder, *_, **__: json.loads((folder / "config.json").read_text())
    )
    for folder in folders:
        sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", str(Path(folder) / "theirs.gguf")]
        if (Path(folder) / "2_Dense").exists():
            sys.argv += ["--sentence-transformers-dense-modules"]
        if Path(folder).name == "mtp":
            sys.argv += ["--mtp"]
        if Path(folder).name == "fused":
            sys.argv += ["--fuse-qkv"]
            if "qwen3_5_moe" in (Path(folder) / "config.json").read_text():
                sys.argv += ["--fuse-gate-up-exps", "--no-mtp"]
        converter.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
