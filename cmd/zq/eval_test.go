package main

import (
	"encoding/xml"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/quantize"
)

// withTexts moves to a folder with a model, two quants of it, and two texts in which a byte is a token.
func withTexts(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	for i, name := range []string{"a.txt", "b.txt"} {
		var text strings.Builder
		for n := range 200 {
			fmt.Fprint(&text, (n+1000*i)*(n+7919))
		}
		writeFile(t, name, text.String())
	}
	for _, typ := range []string{"Q4_0", "Q8_0"} {
		zq(t, "quantize model --no-calibration --no-eval --type "+typ+" -o "+typ+".gguf").exits(0)
	}
}

func TestSeveralCandidatesAndTextsEqualEachAloneAndASavedBase(t *testing.T) {
	withTexts(t)
	const texts = " -f a.txt -f b.txt --ctx 64 --chunks 5 --json"
	all := result[eval.Result](zq(t, "eval Q8_0.gguf Q4_0.gguf --base model --save-base kept.gguf"+texts))
	alone := result[eval.Result](zq(t, "eval Q4_0.gguf --base model -f b.txt --ctx 64 --chunks 5 --json"))
	last, first := all.Results[3], all.Results[1]
	if *last.KLDMean != *alone.KLDMean || last.PPL != alone.PPL ||
		math.Abs(last.KLDDifference.Value-(*last.KLDMean-*first.KLDMean)) > 1e-12 || *last.KLDDifference.Low <= 0 {
		t.Errorf("got %+v, and alone %+v", last, alone.Row)
	}
	for _, flags := range []string{" --json", texts} {
		again := result[eval.Result](zq(t, "eval Q4_0.gguf --base kept.gguf"+flags)).Results[1]
		if *again.KLDMean != *alone.KLDMean || *again.BasePPL != *alone.BasePPL {
			t.Errorf("from the saved base it is %+v", again)
		}
	}
	zq(t, "eval Q4_0.gguf --base kept.gguf -f b.txt").exits(exitError, "was not saved from b.txt")
	zq(t, "eval Q4_0.gguf --base kept.gguf --by-layer").exits(exitUsage, "the base itself")
	data := testenv.ReadFile(t, "kept.gguf")
	data[len(data)-200] ^= 1
	zq(t, "eval Q4_0.gguf --base", writeFile(t, "flipped.gguf", string(data))).exits(exitError, "damaged")
	zq(t, "eval Q4_0.gguf -f a.txt --ctx 64 --calibration a.txt").exits(0, "of a.txt is also in a.txt")
	if quiet := zq(t, "eval Q4_0.gguf -f a.txt --ctx 64 --calibration b.txt -q").exits(0); quiet.stderr != "" {
		t.Errorf("it says %q", quiet.stderr)
	}
}

func TestASavedBaseOfEachVersionStillOpens(t *testing.T) {
	for name, o := range map[string]testmodel.Options{
		"base-version1.gguf": {Width: 8, Heads: 1, Layers: 1},
		"base-version2.gguf": {Architecture: "gemma4_text", Width: 16, Heads: 2}, // its logits are capped
	} {
		r := result[eval.Result](zq(t, "eval --json --base", filepath.Join("testdata", name), testmodel.Write(t, o)))
		if *r.KLDMean > 1e-5 || r.Tokens != 14 {
			t.Errorf("%s gives %+v", name, r.Row)
		}
	}
}

func TestDetailShowsWhereTheErrorIs(t *testing.T) {
	withTexts(t)
	zq(t, `quantize model --type F32 --tensor-type blk.1.ffn_down=Q4_0 --no-calibration --no-eval -o one.gguf`).exits(0)
	const command = "eval one.gguf --base model -f a.txt --ctx 64 --kv-type f32"
	r := result[eval.Result](zq(t, command+" --by-layer --by-position --worst 3 --json"))
	plain := result[eval.Result](zq(t, command+" --json"))
	d := r.Detail
	if l := d.Layers; l[1].Total != 0 || l[2].Attention != 0 || l[2].FeedForward < 0.01 || l[2].Name != "blk.1" {
		t.Errorf("the layers are %+v", l)
	}
	last := d.Positions[len(d.Positions)-1]
	if *r.KLDMean != *plain.KLDMean || last.First != 32 || math.Abs(last.KLD.Value-*r.KLDMean) > 1e-9 {
		t.Errorf("the positions are %+v", d.Positions)
	}
	text := string(testenv.ReadFile(t, "a.txt"))
	if len(d.Worst) != 3 || d.Worst[0].KLD != *r.KLDMax ||
		!strings.Contains(text, d.Worst[2].Before+d.Worst[2].Token) {
		t.Errorf("the worst are %+v", d.Worst)
	}
}

func TestOnlyTheAssistantsTurnsAreScored(t *testing.T) {
	withTexts(t)
	writeFile(t, "chats.jsonl", `{"messages": [`+
		`{"role": "user", "content": "1111"}, {"role": "assistant", "content": "123"}, `+
		`{"role": "user", "content": "1"}, {"role": "assistant", "content": "45"}]}`+
		"\r\n\r\n"+`{"messages": [{"role": "user", "content": "nothing to score"}]}`)
	r := result[eval.Result](zq(t, "eval model -f chats.jsonl --json"))
	if r.Tokens != 3+1+2+1 || r.Chunks != 1 || !r.Chats {
		t.Errorf("got %+v", r.Row)
	}
}

const cueTemplate = `{% if tools %}{% endif %}{% for m in messages %}{{ m.content }}` +
	`{% if m.role == 'assistant' %}<|im_end|>{% endif %}{% endfor %}`

func TestEachGateFailsAFileDamagedOnPurpose(t *testing.T) {
	const call = `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`
	const otherCall = `<tool_call>{"name": "f", "arguments": {"a": 2}}</tool_call>`
	base := testmodel.Scripted(t, cueTemplate,
		[]string{"@tool", call}, []string{otherCall}, []string{"@sky", " blue"}, []string{" green"}, []string{"!"})
	// The same phrases in the same order, with others following each other.
	damaged := testmodel.Scripted(t, cueTemplate,
		[]string{"@tool"}, []string{call, otherCall}, []string{"@sky", " ", "?"}, []string{" blue", " green"})
	t.Chdir(t.TempDir())
	writeFile(t, "text.txt", strings.Repeat("@sky blue", 40))
	writeFile(t, "task.jsonl", `{"query": "@sky", "choices": ["?", "blue"], "gold": "B"}`+"\n"+
		`{"context_options": ["@tool", "@sky"], "continuation": "blue", "gold": 1}`)
	writeFile(t, "tools.jsonl",
		`{"messages": [{"role": "user", "content": "@tool"}], "tools": [{"function": {"name": "f"}}]}`)
	for flags, figure := range map[string]string{
		"--max-kld 0.1":                                     "mean KL divergence",
		"--max-ppl-increase 5%":                             "rise in perplexity",
		"--min-top1 0.9":                                    "top-1 agreement",
		"--task task.jsonl --max-accuracy-drop 1%":          "drop in accuracy",
		"--tool-calls tools.jsonl --min-tool-agreement 90%": "tool calls",
	} {
		zq(t, "eval -f text.txt --ctx 8 "+flags, base, "--base", base).exits(0).prints("pass")
		var suite struct {
			Failures int `xml:"failures,attr"`
		}
		report := zq(t, "eval -f text.txt --ctx 8 --format junit "+flags, damaged, "--base", base).
			exits(exitGate, figure).stdout
		if err := xml.Unmarshal([]byte(report), &suite); err != nil || suite.Failures != 1 {
			t.Errorf("%s reports %s", flags, report)
		}
	}
	zq(t, "eval -f text.txt --ctx 8 --check", base, "--base", base).exits(0)
}

func TestChecksCatchBrokenReleases(t *testing.T) {
	withTexts(t)
	const flags = " --base model -f a.txt --ctx 16 --chunks 1"
	for edit, problem := range map[string]string{
		"--delete tokenizer.chat_template":                                   "no chat template",
		"--set tokenizer.chat_template={{messages[0]}}":                      "leaves out",
		"--set tokenizer.chat_template={{messages[-1].content}}<|im_start|>": "no stop token",
		"--set tokenizer.ggml.add_bos_token=true":                            "otherwise than its base",
	} {
		zq(t, "edit Q8_0.gguf -o broken.gguf "+edit).exits(0)
		zq(t, "eval broken.gguf"+flags).exits(0, "warning", problem)
		zq(t, "eval broken.gguf --check"+flags).exits(exitGate, problem)
	}
	data := testenv.ReadFile(t, "Q8_0.gguf")
	copy(data[len(data)-34:], "\x00\x7c") // the last block's scale
	infinite := writeFile(t, "infinite.gguf", string(data))
	zq(t, "eval Q8_0.gguf --check"+flags, infinite).exits(exitGate, "NaN or an infinity").prints("Q8_0.gguf")
	endless := testmodel.Write(t, testmodel.Options{Edit: func(tensors tensorMap) {
		clear(tensors["lm_head.weight"].Values[testmodel.EndOfText*64:])
	}})
	zq(t, "eval --check"+flags, endless).exits(exitGate, "ends none")
}

func TestNamesStayTextInReports(t *testing.T) {
	withTexts(t)
	const name = "<i>&|a.gguf"
	if os.Rename("Q4_0.gguf", name) != nil {
		t.Skip("this system allows no such file name")
	}
	const command = "eval Q8_0.gguf --base model -f a.txt --ctx 64 --worst 1 --format markdown --report out.html"
	zq(t, command+" --max-kld 0.001 --rival", name).exits(0).prints(`\<i\>\&\|a.gguf`)
	page := string(testenv.ReadFile(t, "out.html"))
	if strings.Contains(page, "<i>") || !strings.Contains(page, "&lt;i&gt;") ||
		!strings.Contains(page, "<circle") || !strings.Contains(page, "ffn_down") {
		t.Errorf("the page is %s", page)
	}
	zq(t, "eval Q8_0.gguf --report Q8_0.gguf").exits(exitError, "Q8_0.gguf")
}

func TestTargetKLDFindsASmallFileThatMeetsIt(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Layers: 1, Context: 64}))
	for _, flags := range []string{"--type Q4_0", "--method rtn"} {
		r := result[quantize.Result](zq(t, "quantize model --chunks 8 --target-kld 0.002 --json -o out.gguf "+flags))
		smaller := 0
		for _, try := range r.Tries {
			if try.Bytes < r.Bytes {
				smaller++
				if try.KLD <= 0.002 {
					t.Errorf("%+v passes too", try)
				}
			}
		}
		size := int64(len(testenv.ReadFile(t, "out.gguf")))
		left, _ := os.ReadDir(".")
		if r.Check.KLDMean > 0.002 || smaller == 0 || size != r.Bytes || len(left) != 2 {
			t.Errorf("%s tries %+v, and leaves %v", flags, r.Tries, left)
		}
	}
	zq(t, "quantize model --chunks 2 --type Q4_0 --target-kld 1e-9").exits(exitGate, "no file meets")
}
