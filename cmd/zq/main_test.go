package main

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func TestEveryCommandReportsOnStdoutAsTextAndAsJSON(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 1}))
	writeFile(t, "text.txt", strings.Repeat("0123456789", 60))
	cases := map[string]struct{ arguments, prints, progress string }{
		"convert":  {"--type F16", "model-F16.gguf", "convert"},
		"imatrix":  {"-f text.txt -o out.dat --ctx 32 --shard 2/3", "out.dat (dat, 8 entries)", "calibrating"},
		"quantize": {"--type q4_0 --calibration text.txt --no-eval", "model-Q4_0.gguf", "quantizing"},
		"eval":     {"-f text.txt --ctx 100 --base model", "6 x 100 tokens, 294 scored", "evaluating"},
		"run":      {"-p 1 -n 2 --seed 1", "\n", ""},
		"bench":    {"-p 4,6 -n 2 -r 1", "tokens/s", "measuring"},
		"info":     {"--tensors", "blk.0.ffn_down.weight", ""},
		"tokenize": {"", "49 50\n", ""},
		"version":  {"--kernels GO", "go kernels", ""},
		"split":    {"--split-max-tensors 7", "whole-00002-of-00002.gguf", "writing"},
		"merge":    {"-o joined.gguf", "joined.gguf", "writing"},
		"edit":     {"-o edited.gguf --set general.name=x", "edited.gguf", "writing"},
	}
	zq(t, "convert model -o whole.gguf").exits(0)
	sh := shell{stdin: "12"}
	for name, kind := range resultTypes {
		c, words := cases[name], name+" --model model "
		switch name {
		case "completion", "pull", "list", "delete", "serve", "cache", "mcp", "steer", "release", "delta", "push",
			"info DELTA", "info --devices": // these need more, and have tests of their own
			continue
		case "version":
			words = name + " "
		case "split", "merge", "edit":
			words = name + " whole.gguf "
		}
		words += c.arguments
		text := sh.run(t, words).exits(0, c.progress)
		text.prints(c.prints)
		if c.prints == "" || c.progress == "" && text.stderr != "" {
			t.Errorf("%s has no case, or says %q", name, text.stderr)
		}
		asJSON := sh.run(t, words+" --json --quiet").exits(0)
		decoder := json.NewDecoder(strings.NewReader(asJSON.stdout))
		decoder.DisallowUnknownFields()
		err := decoder.Decode(reflect.New(kind).Interface())
		if err != nil || strings.Count(asJSON.stdout, "\n") != 1 || asJSON.stderr != "" {
			t.Errorf("%s --json prints %.200q and says %q: %v", name, asJSON.stdout, asJSON.stderr, err)
		}
		zq(t, name+" --help").exits(0).prints("Usage: zq " + name)
	}
	zq(t, "imatrix --merge out.dat out.dat -o both.gguf").exits(0).prints("both.gguf (gguf, 8 entries)")
}

func TestWrongUsageExitsWith2BeforeAnyFileIsRead(t *testing.T) {
	t.Chdir(t.TempDir())
	for words, want := range map[string]string{
		"":                                             "zq --help",
		"quantise m.gguf":                              "quantize",
		"info":                                         "no model",
		"info m.gguf --model n.gguf":                   "two models",
		"info m.gguf --tensor":                         "zq info --help",
		"version -t -1":                                "--threads",
		"version -t many":                              `"many"`,
		"version -t":                                   "missing",
		"version -t 99999999999999999999":              "too large",
		"version --device tpu":                         "tpu",
		"version --kernels sse":                        "sse",
		"convert m.gguf --type q4_0":                   "zq quantize",
		"quantize m.gguf --type Q9":                    "Q9",
		"quantize m.gguf --method finest":              "rtn",
		"quantize m.gguf --mix random":                 "stock",
		"quantize m.gguf --tensor-type (=q8_0":         "(",
		"quantize m.gguf --chunks -1":                  "--chunks",
		"quantize m.gguf --no-calibration --imatrix i": "contradicts",
		"imatrix m.gguf":                               "-o",
		"imatrix a b -o c":                             "--merge",
		"imatrix --merge -o c":                         "no files",
		"imatrix --merge a -o c --ctx 4":               "--ctx",
		"imatrix m.gguf -o c --shard 0/2":              "0/2",
		"imatrix m.gguf -o c --shard 2":                "I/N",
		"imatrix m.gguf -o c --format csv":             "csv",
		"eval m.gguf --max-kld 1":                      "--base",
		"eval m.gguf --base b --max-kld nan":           "NaN",
		"eval m.gguf --ctx 2":                          "--ctx",
		"eval m.gguf --base b --min-top1 90":           "percentage",
		"run m.gguf --top-p 2":                         "--top-p",
		"run m.gguf -n -1":                             "--max-tokens",
		"run m.gguf --seed -1":                         "--seed",
		"run m.gguf --raw --system x":                  "--raw",
		"bench m.gguf -r 0":                            "-r",
		"bench m.gguf -p 0 -n 0":                       "nothing",
		"bench m.gguf -p 1,x":                          `"x"`,
		// A script's variable that is not set, without quotes and with them.
		"quantize m.gguf -o --dry-run": "missing before --dry-run",
		"eval m.gguf -f --json":        "missing before --json",
		"quantize m.gguf --imatrix=":   "empty",
		"eval m.gguf --file=":          "empty",
		"eval m.gguf --base=":          "empty",
	} {
		if e := zq(t, words).exits(exitUsage, want); e.stdout != "" {
			t.Errorf("zq %s prints %q", words, e.stdout)
		}
	}
}

func TestErrorsExitWith1AndAFailedGateWith3(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	for words, want := range map[string]string{
		"info absent.gguf":                    "absent.gguf",
		"eval model -f absent.txt":            "absent.txt",
		"quantize model -o absent/out.gguf":   "absent",
		"info owner/uncached":                 "owner/uncached",
		"run model -p x --device cuda:99":     "--device cpu",
		"quantize model --tensor-type x=q8_0": "no tensor",
	} {
		if e := zq(t, words+" --json").exits(exitError, want); e.stdout != "" {
			t.Errorf("zq %s prints %q", words, e.stdout)
		}
	}
	zq(t, "quantize model --type Q4_0 --no-calibration --no-eval -o small.gguf").exits(0)
	const gate = "eval small.gguf --base model --ctx 032 --chunks 2 --json --max-kld "
	if r := result[eval.Result](zq(t, gate+"1")); r.Verdict != "pass" || r.Context != 32 {
		t.Errorf("the verdict is %q at a context of %d", r.Verdict, r.Context)
	}
	zq(t, gate+"1e-6").exits(exitGate, "above --max-kld 1e-06").prints(`"verdict":"fail"`)
}

func TestInterruptEndsAWaitForInput(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	for _, command := range []string{"run", "tokenize"} {
		ctx, cancel := context.WithCancel(t.Context())
		stdin, keyboard := io.Pipe()
		go func() {
			_, _ = io.WriteString(keyboard, "half a line") // it returns once zq is reading
			cancel()
		}()
		var stderr strings.Builder
		code := process{stdin, io.Discard, &stderr, shell{}.getenv, ""}.main(ctx, []string{command, model})
		testenv.Must(t, keyboard.Close())
		if code != exitError || stderr.String() != "zq: interrupted\n" {
			t.Errorf("%s exits with %d, saying %q", command, code, stderr.String())
		}
	}
}

func TestAForeignFileIsDescribedAndItsNamesCannotSteerTheTerminal(t *testing.T) {
	t.Chdir(t.TempDir())
	const hostile = "a\x1b[2J\u009b\x7f\r\u202e\nforged"
	meta := &gguf.Metadata{}
	meta.Set("general.architecture", hostile)
	meta.Set(hostile, []string{hostile})
	tensors := []gguf.TensorInfo{{Name: hostile + ".weight", Type: gguf.Q8_0, Shape: []int{32, 2}}}
	w, err := gguf.Create("foreign.gguf", meta, tensors)
	testenv.Must(t, err)
	_, err = w.Write(make([]byte, 68))
	testenv.Must(t, err)
	testenv.Must(t, w.Commit())
	const requantize = "quantize foreign.gguf --type Q4_0 --allow-requantize"
	for words, code := range map[string]int{
		"info foreign.gguf --tensors": 0, "convert foreign.gguf": 0, requantize: 0, requantize + " --dry-run": 0,
		"quantize foreign.gguf": exitError, "run foreign.gguf": exitError,
	} {
		for _, format := range []string{"", " --json"} {
			e := zq(t, words+format).exits(code)
			all := e.stdout + e.stderr
			steers := func(r rune) bool { return r != '\n' && unicode.IsControl(r) || r == '\u202e' }
			if strings.ContainsFunc(all, steers) || strings.Contains(all, "\nforged") {
				t.Errorf("zq %s writes %q", words+format, all)
			}
		}
	}
	m := result[inspect.Model](zq(t, "info foreign.gguf --json"))
	if m.Architecture != hostile || m.Type != "Q8_0" || m.Parameters != 64 || m.BitsPerWeight != 8.5 {
		t.Errorf("the description is %#v", m)
	}
}

func TestTokenize(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	const spaceThe = 256 + 5
	for text, want := range map[string][]int32{
		"": {}, "\ufeff1 the\r\n": {'1', spaceThe, '\r', '\n'}, "1<|im_end|>": {'1', testmodel.TurnEnd},
	} {
		got := result[[]int32](shell{stdin: text}.run(t, "tokenize model --json"))
		if !slices.Equal(got, want) || got == nil {
			t.Errorf("%q gives %v, want %v", text, got, want)
		}
	}
	if got := result[[]int32](shell{stdin: "<|im_end|>"}.run(t, "tokenize model --json --no-special")); got[0] != '<' {
		t.Errorf("--no-special gives %v", got)
	}
	shell{stdin: "\x1b the"}.run(t, "tokenize model --pieces").exits(0).prints(`27 "\x1b"`, `261 " the"`)
	shell{stdin: "ok\n\xff"}.run(t, "tokenize model").exits(exitError, "standard input", "line 2")
}

func TestProgressInALogIsFewPlainLines(t *testing.T) {
	var log strings.Builder
	d := process{stderr: &log, getenv: os.Getenv}.newDisplay(false)
	progress := job.Progress(d.show)
	for done := range int64(50) {
		progress.Steps("working", done, 200)
	}
	d.shown = time.Now().Add(-time.Hour)
	d.pace = pace{began: d.shown, steady: true}
	progress.Steps("working", 50, 200)
	progress.Steps("working", 51, 200)
	d.quiet = true
	progress.Notef("a note")
	progress.Warnf("a %s", "risk\x1b")
	got := log.String()
	if !strings.HasPrefix(got, "working\nworking: 25%, about 3.0 h") ||
		!strings.HasSuffix(got, " left\nwarning: a risk\\x1b\n") ||
		strings.Count(got, "\n") != 3 {
		t.Errorf("the log is %q", got)
	}
}
