package main

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func grammar(t testing.TB) *kong.Node {
	parser, err := process{}.parser(&commandLine{}, &resolver{}, func(int) {})
	testenv.Must(t, err)
	return parser.Model.Node
}

func TestLlamaCppsSpellingsBecomeOurs(t *testing.T) {
	root := grammar(t)
	for given, want := range map[string]string{
		"serve -m q -ngl 99 -np 4 --temp 0.2": "serve -m q --gpu-layers 99 --max-concurrent 4 --temperature 0.2",
		"-ngl=0 run q --ctx-size 8 --top_k 3": "--gpu-layers=0 run q --ctx 8 --top-k 3",
		"run q -ngl auto -s -1 -no-cnv":       "run q --raw",
		"run q -ngl all -fa on -fa -n 2":      "run q --gpu-layers=9999 --flash-attn on --flash-attn -n 2",
		"-qt 2 help run":                      "-qt 2 run --help",
		"run --version --json":                "version --json",
		// Values and arguments are left alone, whatever they look like.
		"run help -p -ngl --system --version": "run help -p -ngl --system --version",
		"run q -qp -np -n32 -- -ngl":          "run q -qp -np -n32 -- -ngl",
		"bench q --peer-arg -fa --peer-arg 1": "bench q --peer-arg -fa --peer-arg 1",
		"edit q --set=a_b=c_d":                "edit q --set=a_b=c_d",
	} {
		got, err := respell(root, strings.Fields(given))
		if strings.Join(got, " ") != want || err != nil {
			t.Errorf("%q becomes %q and %v, want %q", given, got, err, want)
		}
	}
}

func TestACommandLineOfLlamaCppsGivesTheSameAnswer(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	want := zq(t, "run model --json --raw -p 12 -n 20 --ctx 9 --temperature 1.5 --seed 3").exits(0, "context of 9")
	got := zq(t, "run -m model --json -no-cnv -p 12 --n-predict 20 -c 9 --temp 1.5 -s 3 -ngl 0").exits(0)
	if got.stdout != want.stdout {
		t.Errorf("got %s, want %s", got.stdout, want.stdout)
	}
}

func TestOtherFlagsOfLlamaCppsAreAnswered(t *testing.T) {
	for words, want := range map[string]string{
		"run m -np 2":               "zq's is --max-concurrent, a flag of serve and mcp, and not of run",
		"run m -ctk q8_0":           "--kv-type",
		"run m -f prompt.txt":       "-p -",
		"run m --port 1":            "--port is a flag of serve, and not of run",
		"run m --mirostat 2":        "a request to serve",
		"run m -ngl":                "missing",
		"serve m --jinja":           "always does that",
		"serve m --mlock":           "no such flag",
		"serve m -tb 4":             "--threads",
		"eval m --hellaswag":        "--task",
		"bench m -o json":           "--format",
		"convert m --audio":         "only text",
		"quantize m --prune-layers": "no such flag",
		"help quantise":             "quantize",
	} {
		zq(t, words).exits(exitUsage, want)
	}
}

func TestHelpHasACommandsOwnFlagsFirst(t *testing.T) {
	help := zq(t, "help eval").exits(0).stdout
	own, shared := strings.Index(help, "--max-kld-p99"), strings.Index(help, "--threads")
	if help != zq(t, "eval --help").stdout || own < 0 || shared < own {
		t.Errorf("the help is %s", help)
	}
	zq(t, "help").exits(0).prints("Commands:", "zq help COMMAND")
	zq(t, "--version").exits(0).prints(zq(t, "version").stdout)
}

func TestAdviceNamesOnlyFlagsThatZqHas(t *testing.T) {
	r := respelling{root: grammar(t)}
	for _, h := range slices.Concat(twins, counterparts, strangers) {
		for _, flag := range regexp.MustCompile(`--[a-z-]+`).FindAllString(h.same+" "+h.advice, -1) {
			if r.own(flag) == nil && r.takers(flag) == "" {
				t.Errorf("the advice for %s names %s", h.spellings, flag)
			}
		}
	}
}

func TestEveryFlagInLlamaCppsSourceHasAnAnswer(t *testing.T) {
	source := os.Getenv("ZQ_TEST_LLAMA_SOURCE")
	if source == "" {
		t.Skip("ZQ_TEST_LLAMA_SOURCE names no checkout of llama.cpp")
	}
	root, count := grammar(t), 0
	for file, commands := range map[string]string{
		"common/arg.cpp": "run serve eval imatrix tokenize", "tools/llama-bench/llama-bench.cpp": "bench",
		"tools/quantize/quantize.cpp": "quantize", "tools/gguf-split/gguf-split.cpp": "split",
		"convert_hf_to_gguf.py": "convert",
	} {
		text := testenv.ReadFile(t, filepath.Join(source, file))
		for _, match := range regexp.MustCompile(`"(--?[a-zA-Z][a-zA-Z0-9.-]*)"`).FindAllSubmatch(text, -1) {
			count++
			for command := range strings.FieldsSeq(commands) {
				got, err := respell(root, []string{command, string(match[1])})
				r := respelling{root: root, command: commandNamed(root, command)}
				if err == nil && got[0] != "version" && r.own(got[1]) == nil {
					t.Errorf("zq %s has no answer to %s", command, match[1])
				}
			}
		}
	}
	if count < 500 {
		t.Errorf("only %d flags were found", count)
	}
}

func FuzzRespell(f *testing.F) {
	f.Add("-qt 2 help run -ngl=all --top_k -fa -- -é")
	root := grammar(f)
	f.Fuzz(func(t *testing.T, line string) {
		given := strings.Split(line, " ")
		_, _ = respell(root, given)
		if strings.Join(given, " ") != line {
			t.Errorf("the arguments have become %q", given)
		}
	})
}
