package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/quantize"
	"github.com/zenlm/zq/release"
)

// withoutChat is a model that has no check on whether it stops.
func withoutChat(t *testing.T, o testmodel.Options) {
	o.Width, o.Layers, o.Context = 256, 1, 64
	inFolder(t, testmodel.Write(t, o))
	testenv.Must(t, os.RemoveAll("model/chat_template.jinja"))
	const config = "model/tokenizer_config.json"
	writeFile(t, config, strings.Replace(string(testenv.ReadFile(t, config)), `"chat_template"`, `"unused"`, 1))
}

// contentOf lists a GGUF's keys with their types and values, and its tensors with their types.
func contentOf(t *testing.T, path string) (lines []string) {
	file, err := gguf.Open(path)
	testenv.Must(t, err)
	defer func() { _ = file.Close() }()
	for _, key := range file.Metadata().Keys() {
		value, _ := file.Metadata().Get(key)
		lines = append(lines, fmt.Sprintf("%s %T %[2]v", key, value))
	}
	for _, info := range file.Tensors() {
		lines = append(lines, info.Name+" "+info.Type.String())
	}
	return lines
}

func wantContent(t *testing.T, path string, wanted ...string) {
	t.Helper()
	lines := contentOf(t, path)
	for _, line := range wanted {
		if !slices.Contains(lines, line) {
			t.Errorf("%s lacks %s", path, line)
		}
	}
}

const ladder = `
[release]
output = "out"
method = "rtn"
chunks = 2
eval-chunks = 1
allow-damaged = true
quantized-by = "me"
tensor-type = ["attn_=Q5_K"]
max-kld = 100

[[release.recipe]]
name = "q4_k_l"

[[release.recipe]]
name = "special"
type = "Q3_K_M"
method = "gptq"
Tensor_Type = ["attn_v=Q8_0"]
set = ["general.description=mine"]
save-plan = "special.json"

[[release.recipe]]
name = "strict"
type = "Q2_K"
no-calibration = true
max-kld-p99 = 1e-9
`

func TestEachRecipeHasItsOwnOptionsAndGates(t *testing.T) {
	withoutChat(t, testmodel.Options{})
	writeFile(t, "release.toml", ladder)
	plan := result[release.Result](zq(t, "release model --config release.toml --dry-run --json"))
	if left, _ := filepath.Glob("out*"); left != nil || len(plan.Quants) != 3 {
		t.Errorf("a dry run leaves %q, and plans %d files", left, len(plan.Quants))
	}
	run := zq(t, "release model --config release.toml").exits(exitGate, "strict")
	var planned []string
	for i, step := range plan.Estimate.Steps {
		label := strings.TrimPrefix(step.Of+": "+step.Stage, ": ")
		planned = append(planned, fmt.Sprintf("step %d of %d: %s", i+1, len(plan.Estimate.Steps), label))
	}
	shown := regexp.MustCompile(`(?m)^step [^%\n]*$`).FindAllString(run.stderr, -1)
	if !slices.Equal(shown, planned) {
		t.Errorf("the steps were %q, and the plan %q", shown, planned)
	}
	wantContent(t, "out/model-Q4_K_L.gguf", "token_embd.weight Q8_0", "output.weight Q8_0", "blk.0.ffn_up.weight Q4_K",
		"blk.0.attn_v.weight Q5_K", "general.quantized_by string me", "zq.quantize.method string rtn")
	wantContent(t, "out/model-special.gguf", "blk.0.attn_v.weight Q8_0", "blk.0.attn_q.weight Q5_K",
		"general.description string mine", "zq.quantize.method string gptq")
	saved := testenv.ReadFile(t, "special.json")
	if _, err := os.Stat("out/model-strict.gguf"); err == nil || !bytes.Contains(saved, []byte("Q8_0")) {
		t.Error("the file that failed its own gate is published, or the plan is not saved")
	}

	writeFile(t, "release.toml", strings.NewReplacer("1e-9", "100", "=mine", "=other").Replace(ladder))
	for i, q := range result[release.Result](zq(t, "release model --config release.toml --json")).Quants {
		if q.Reused != (i != 1) || q.Evaluation.Verdict != "pass" {
			t.Errorf("after a change, %s is reused: %t, and has %q", q.Type, q.Reused, q.Evaluation.Verdict)
		}
	}
	again := result[release.Result](zq(t, "release model --config release.toml --dry-run --json"))
	if len(again.Estimate.Steps) > 0 {
		t.Errorf("%v are still to do", again.Estimate.Steps)
	}

	for recipe, message := range map[string]string{
		`{type = "Q4_0", max-kdl = 1}`:       "max-kdl",
		`{type = "Q4_0", calibration = "x"}`: "no setting of a recipe",
		`{name = "../up", type = "Q4_0"}`:    "its name",
		`{name = "manifest", type = "Q4_0"}`: "its name",
		`{name = "q8_0", type = "Q4_0"}`:     "two different recipes",
		`{name = "small"}`:                   "give it a type",
		`{type = "Q4_0", fit = "8G"}`:        "--fit chooses",
		`{type = "Q4_0", size = "much"}`:     "not a size",
		`type = "Q4_0"`:                      "TOML table",
	} {
		zq(t, "release model -o bad --types Q8_0 --recipe", recipe).exits(exitUsage, message)
	}
}

func TestAFileFitsItsMemoryWithTheContext(t *testing.T) {
	withoutChat(t, testmodel.Options{})
	// 2 heads of 64, for keys and values, take 512 bytes a position.
	const overhead, memory = 300e6 + 64*512, 301.15e6
	const command = "release model -o out --chunks 2 --eval-chunks 1 --allow-damaged --fit "
	r := result[release.Result](zq(t, command+"301.15M,8G,16G --json"))
	if len(r.Quants) != 2 || !strings.HasSuffix(r.Quants[0].Type, "-0.30115GB") || r.Quants[1].Type != "Q8_0" {
		t.Fatalf("got %+v", r.Quants)
	}
	if size := r.Quants[0].Files[0].Bytes; size > memory-overhead || size > r.Quants[1].Files[0].Bytes {
		t.Errorf("the file has %d bytes", size)
	}
	card := string(testenv.ReadFile(t, "out/README.md"))
	if !strings.Contains(card, `| 16GB | [Q8\_0](model-Q8_0.gguf) |`) {
		t.Errorf("the card is %s", card)
	}
	zq(t, command+"300M").exits(exitError, "IQ2_XXS", "--fit-context")
	zq(t, command+"8G --fit-context 65").exits(exitUsage, "64 positions")
}

func TestAReleaseTakesAMatrixAndACardTemplate(t *testing.T) {
	withoutChat(t, testmodel.Options{})
	zq(t, "imatrix model --chunks 1 -o mine.dat").exits(0)
	writeFile(t, "card.md", "\ufeff---\r\nlicense: mit\r\ntags: [own]\r\n---\r\n"+
		"# {{ zq.name }} {{ x }}\r\n\r\n{{zq.files}}\r\n\r\nBye\r\n")
	const command = "release model -o out --types Q4_0 --method rtn --imatrix mine.dat --eval-chunks 1 " +
		"--allow-damaged --card-template card.md"
	if run := zq(t, command).exits(0); strings.Contains(run.stderr, "calibrating") {
		t.Errorf("it calibrates: %s", run.stderr)
	}
	zq(t, "quantize model alone.gguf Q4_0 --method rtn --imatrix mine.dat --no-eval").exits(0)
	if !bytes.Equal(testenv.ReadFile(t, "alone.gguf"), testenv.ReadFile(t, "out/model-Q4_0.gguf")) {
		t.Error("the release's file is not quantize's")
	}
	wanted := regexp.MustCompile(`^---\npipeline_tag: text-generation\nlicense: mit\ntags: \[own\]\n---\n\n` +
		`# model \{\{ x \}\}\n\n## Files\n\n(\|.*\n){3}\nBye\n$`)
	if card := testenv.ReadFile(t, "out/README.md"); !wanted.Match(card) {
		t.Errorf("the card is %s", card)
	}
	writeFile(t, "card.md", "{{zq.flies}}")
	zq(t, command).exits(exitError, "zq.flies", "files")
}

func TestLlamaQuantizesFlagsWork(t *testing.T) {
	withoutChat(t, testmodel.Options{})
	const quick = " --no-calibration --no-eval"
	zq(t, "convert model --outtype f16 --outfile m-{ftype}.gguf").exits(0)
	zq(t, "split m-f16.gguf --split-max-tensors 5").exits(0)
	writeFile(t, "types.txt", "\ufeffffn_up=q6_k  ffn_down=Q5_0 # why\r\nweight=q4_1\r\n")
	zq(t, "quantize --keep-split --output-tensor-type q5_k --token-embedding-type q8_0 --tensor-type-file types.txt "+
		"--override-kv general.author=str:a=b --override-kv general.file_type=int:7 m-f16-00001-of-00003.gguf "+
		"q.gguf 15 1"+quick).exits(0)
	wantContent(t, "q-00003-of-00003.gguf", "output.weight Q5_K", "token_embd.weight Q8_0", "blk.0.ffn_up.weight Q6_K",
		"blk.0.ffn_down.weight Q5_0", "blk.0.attn_q.weight Q4_1",
		"general.author string a=b", "general.file_type uint32 7")
	r := result[quantize.Result](zq(t, "quantize model q3_k_xl --dry-run --json"))
	if r.Output != "model-Q3_K_XL.gguf" {
		t.Errorf("the output is %s", r.Output)
	}
	zq(t, "quantize model out.gguf").exits(exitUsage, "[OUT] TYPE")
	zq(t, "quantize model Q4_0 --type Q5_0").exits(exitUsage, "two types")
	zq(t, "quantize model --keep-split").exits(exitUsage, "needs a GGUF")
	zq(t, "quantize model --output-tensor-type Q4_K_M").exits(exitUsage, "--output-tensor-type")
	zq(t, "quantize model -o types.txt --tensor-type-file types.txt").exits(exitError)

	withoutChat(t, testmodel.Options{Tied: true})
	zq(t, "quantize model q.gguf Q4_0 --output-tensor-type q5_0"+quick).exits(0)
	wantContent(t, "q.gguf", "token_embd.weight Q5_0")
}

func TestEveryWriterSetsKeys(t *testing.T) {
	withoutChat(t, testmodel.Options{})
	writeFile(t, "model/README.md", "---\nlicense: mit\nbase_model: [a/b, c/d]\n---\n")
	writeFile(t, "keys.json", `{"general.license": null, "general.tags": ["x"], "general.sampling.temp": 1,
		"general.base_models": [{"name": "B"}], "own.count": 3}`)
	zq(t, "convert model -o m.gguf").exits(0)
	wantContent(t, "m.gguf", "general.license string mit",
		"general.base_model.1.repo_url string https://huggingface.co/c/d")
	zq(t, "delta create model model --lossless -o same.delta").exits(0)
	for command, path := range map[string]string{
		"convert model": "o.gguf", "quantize model Q8_0 --no-eval": "o.gguf", "edit m.gguf": "o.gguf",
		"merge m.gguf": "o.gguf", "split m.gguf --split-max-tensors 99": "o-00001-of-00001.gguf",
		"delta apply model same.delta": "o.gguf",
	} {
		zq(t, command+" -o o.gguf --metadata keys.json --set general.author=me").exits(0)
		wantContent(t, path, "general.tags []string [x]", "general.sampling.temp float32 1", "own.count uint32 3",
			"general.base_model.count uint32 1", "general.base_model.0.name string B", "general.author string me")
		text := strings.Join(contentOf(t, path), "\n")
		if strings.Contains(text, "license") || strings.Contains(text, "c/d") {
			t.Errorf("%s keeps a key that was removed", command)
		}
		testenv.Must(t, os.Remove(path))
	}
	zq(t, "convert model --set llama.block_count=5").exits(exitError, "would break the model")
	for text, message := range map[string]string{
		`{"author": "x"}`: "no GGUF key", `[1]`: "no JSON object", `{"general.license": 1}`: "string",
		`{"a.b": {}}`: "a text", `{"general.base_models": ["x"]}`: "list of objects",
		`{"a.b": [1, "x"]}`: "no []uint32",
	} {
		zq(t, "convert model --metadata", writeFile(t, "keys.json", text)).exits(exitError, "keys.json", message)
	}
}
