"""Compiles the zq command and libzq into the wheel. It needs Go, a C compiler and the whole checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeParts(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        checkout = Path(self.root).resolve().parents[1]
        if not (checkout / "go.mod").exists():
            raise RuntimeError(f"{checkout} is not a checkout of zq: install from the git URL, or from a wheel")
        if not shutil.which("go"):
            raise RuntimeError("go is not on PATH, and it compiles zq: install Go 1.26, or use a wheel")
        # An editable install runs from the source folder, and so needs the parts there.
        editable = version == "editable"
        self.scratch = tempfile.TemporaryDirectory()
        native = Path(self.root, "src/zq/native") if editable else Path(self.scratch.name)
        library = {"darwin": "libzq.dylib", "win32": "libzq.dll"}.get(sys.platform, "libzq.so")
        command = "zq" + (sysconfig.get_config_var("EXE") or "")
        # Both are built alike, so that they share compiled packages. GOFLAGS may add the tag llama.
        for name, mode, package in (library, "c-shared", "libzq"), (command, "default", "zq"):
            flags = ["-trimpath", "-ldflags=-s", f"-buildmode={mode}", "-o", str(native / name)]
            environment = os.environ | {"CGO_ENABLED": "1"}
            subprocess.run(["go", "build", *flags, f"./cmd/{package}"], cwd=checkout, env=environment, check=True)
            if not editable:
                build_data["force_include"][str(native / name)] = f"zq/native/{name}"
        for name in "LICENSE", "NOTICE":
            build_data["extra_metadata"][str(checkout / name)] = name
        platform = os.environ.get("ZQ_WHEEL_PLATFORM") or sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
