import subprocess

import pytest


def test_the_example_answers_as_the_command_does(root, run, gguf, answer, tmp_path):
    example = "cargo", "run", "--quiet", "--manifest-path", root / "bindings/rust/Cargo.toml", "--example", "generate"
    assert run(*example, gguf, "Name a fruit.", cwd=tmp_path) == answer("Name a fruit.", 64) + "\n"
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run(*example, "absent.gguf", "a", cwd=tmp_path, stderr=subprocess.PIPE)
    assert "absent.gguf" in failure.value.stderr
