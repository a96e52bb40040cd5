// Fills built/ with the Go program, the runtime of the Go release that compiled it, and the licences.
import { execFileSync } from "node:child_process";
import fs from "node:fs";

process.chdir(import.meta.dirname);
const env = { ...process.env, GOOS: "js", GOARCH: "wasm" };
const go = (...words) => execFileSync("go", words, { env, encoding: "utf8", stdio: ["ignore", "pipe", "inherit"] }).trim();

go("build", "-tags=simd128", "-trimpath", "-ldflags=-s", "-o", "built/zq.wasm", "../../cmd/zq-wasm");
for (const file of [`${go("env", "GOROOT")}/lib/wasm/wasm_exec.js`, "../../LICENSE", "../../NOTICE"]) {
  fs.writeFileSync(`built/${file.split("/").pop()}`, fs.readFileSync(file)); // a copy would keep a read-only mode
}
