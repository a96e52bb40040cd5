// Runs a Go test binary with the SIMD kernels, for "go test -exec".
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import vm from "node:vm";

import { link } from "../boot.js";

Object.assign(globalThis, { fs, path });
const root = execFileSync("go", ["env", "GOROOT"], { encoding: "utf8" }).trim();
vm.runInThisContext(fs.readFileSync(path.join(root, "lib/wasm/wasm_exec.js"), "utf8"));

const go = Object.assign(new globalThis.Go(), { argv: process.argv.slice(2), env: { TMPDIR: os.tmpdir() }, exit: process.exit });
const compile = (file) => WebAssembly.compile(fs.readFileSync(file));
await go.run(await link(go, await compile(process.argv[2]), await compile(new URL("../kernels.wasm", import.meta.url))));
