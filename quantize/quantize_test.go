package quantize

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// wide has rows that are whole blocks of every type.
var wide = testmodel.Options{Width: 256, FeedForward: 256, Layers: 1, DType: "BF16"}

func TestDefaultsCalibrateOnBuiltInTextAndCheck(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{Layers: 1, Tied: true})
	out := quantize(t, Options{Model: model, Chunks: 2})
	chunks, _ := out.meta.Int("quantize.imatrix.chunks_count")
	fileType, _ := out.meta.Int("general.file_type")
	if out.Type != "Q4_K_M" || out.Method != "best" || out.Mix != "measured" || fileType != 15 || chunks != 2 ||
		!strings.Contains(out.Importance, "built-in") || out.Check.Text == out.Importance {
		t.Errorf("%s (%d) was calibrated on %d chunks of %q, and checked on %q",
			out.Type, fileType, chunks, out.Importance, out.Check.Text)
	}
	want, err := eval.Run(t.Context(), eval.Options{Model: out.Output, Base: model, Chunks: checkChunks})
	testenv.Must(t, err)
	c := out.Check
	if c.KLDMean != *want.KLDMean || c.Tokens != want.Tokens || c.Top1Agreement != *want.Top1Agreement ||
		!(c.KLDMean > 0 && c.KLDMean < 0.05) {
		t.Errorf("the check is %+v, and eval gives %g", *c, *want.KLDMean)
	}
	plain := quantize(t, Options{Model: model, NoCalibration: true, NoEval: true})
	if plain.sameTensors(out.content) || plain.Importance != "" || plain.Check != nil || plain.Method != "rtn" {
		t.Errorf("without calibration the tensors are the same, or the run said %q", plain.said)
	}
}

func TestEveryMixWritesWhatItPlanned(t *testing.T) {
	model := testmodel.Write(t, wide)
	given := makeImatrix(t, model, sampleText(t))
	needsExperts := func(name string) bool { return strings.Contains(name, "MOE") }
	for _, name := range slices.DeleteFunc(mix.Names(), needsExperts) {
		out := quantize(t, Options{
			Model: model, Type: strings.ToLower(name), Method: "rtn", Imatrix: given, NoEval: true,
		})
		if out.Type != name {
			t.Errorf("%s is reported as %s", name, out.Type)
		}
	}
}

func TestImatrixFileEqualsCalibrationOnItsText(t *testing.T) {
	for _, o := range []testmodel.Options{wide, {Architecture: "gpt2", Tied: true}, {Architecture: "qwen3"}} {
		model, text := testmodel.Write(t, o), sampleText(t)
		direct := quantize(t, Options{Model: model, Type: "Q4_0", Method: "rtn", Calibration: text, NoEval: true})
		given := makeImatrix(t, model, text)
		fromFile := quantize(t, Options{Model: model, Type: "Q4_0", Method: "rtn", Imatrix: given, NoEval: true})
		if !direct.sameTensors(fromFile.content) || len(fromFile.Notes) != len(direct.Notes) ||
			strings.Contains(fromFile.said, "no entry") {
			t.Errorf("%q: the tensors differ, or the notes: %q and %q", o.Architecture, direct.Notes, fromFile.Notes)
		}
		if bytes.Contains(testenv.ReadFile(t, direct.Output), []byte(filepath.Dir(text))) {
			t.Error("the file names the folder of its text")
		}
	}
}

func TestEightBitsAndFloatsAreNeverCalibrated(t *testing.T) {
	model, text := testmodel.Write(t, testmodel.Options{}), sampleText(t)
	given := makeImatrix(t, model, text)
	for _, name := range []string{"Q8_0", "F16"} {
		plain := quantize(t, Options{Model: model, Type: name, NoCalibration: true, NoEval: true})
		want := testenv.ReadFile(t, plain.Output)
		for _, o := range []Options{{}, {Calibration: text}, {Imatrix: given}} {
			o.Model, o.Type, o.NoEval = model, name, true
			out := quantize(t, o)
			if !bytes.Equal(testenv.ReadFile(t, out.Output), want) ||
				out.Importance != "" || strings.Contains(out.said, "calibrating") {
				t.Errorf("%s was calibrated with %+v", name, o)
			}
		}
	}
}

// madeUpImatrix gives each matrix of a model's blocks sums that are the same on every machine.
func madeUpImatrix(t *testing.T, model string, edit func(m *imatrixfile.Matrix)) string {
	plan, err := Run(t.Context(), Options{Model: model, DryRun: true})
	testenv.Must(t, err)
	m := &imatrixfile.Matrix{Chunks: 1, ChunkSize: 4}
	for _, tensor := range plan.Tensors {
		if len(tensor.Shape) == 2 && tensor.Name != "token_embd.weight" {
			e := imatrixfile.Entry{Name: tensor.Name, Columns: tensor.Shape[0], Counts: []float32{4}}
			for column := range e.Columns {
				e.Sums = append(e.Sums, float32(1+column*column%97)+0.125)
			}
			m.Entries = append(m.Entries, e)
		}
	}
	edit(m)
	path := filepath.Join(t.TempDir(), "made-up.gguf")
	testenv.Must(t, m.WriteGGUF(path))
	return path
}

func TestADamagedOrForeignImatrixIsRefusedOrPassedOver(t *testing.T) {
	const name = "blk.0.ffn_up.weight"
	o := Options{Model: testmodel.Write(t, wide), Method: "rtn", NoEval: true}
	with := func(edit func(m *imatrixfile.Matrix)) Options {
		o.Imatrix = madeUpImatrix(t, o.Model, edit)
		return o
	}
	marked := testenv.ReadFile(t, with(func(m *imatrixfile.Matrix) { m.Entry(name).Sums[9] = 12345.5 }).Imatrix)
	bits := func(v float64) []byte { return binary.LittleEndian.AppendUint32(nil, math.Float32bits(float32(v))) }
	o.Imatrix = testenv.WriteFile(t, "nan.gguf", string(bytes.Replace(marked, bits(12345.5), bits(math.NaN()), 1)))
	refused(t, o, name, "NaN")

	o.Imatrix = makeImatrix(t, testmodel.Write(t, testmodel.Options{}), sampleText(t))
	refused(t, o, ".weight", "64 columns", "256 columns")
	refused(t, with(func(m *imatrixfile.Matrix) {
		m.Entries = m.Entries[:1]
		m.Entries[0].Name = "encoder.weight"
	}), "another model")

	// Columns that are all equally unimportant are weighted alike.
	plain := quantize(t, Options{Model: o.Model, NoCalibration: true, NoEval: true})
	zeros := quantize(t, with(func(m *imatrixfile.Matrix) { clear(m.Entry(name).Sums) }))
	gap := quantize(t, with(func(m *imatrixfile.Matrix) { m.Entry(name).Name = "blk.9.ffn_up.weight" }))
	gap.wantSaid(t, "no entry for 1 tensor", name, "blk.9.ffn_up.weight")
	if !bytes.Equal(zeros.data[name], plain.data[name]) ||
		!gap.sameTensors(zeros.content) || zeros.sameTensors(plain.content) {
		t.Error("zero or missing importance does not give plain rounding of just that tensor")
	}
}

func TestACopiedTensorNeedsNoImportance(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v4"})
	out := quantize(t, Options{Model: model, Method: "rtn", Calibration: sampleText(t), Chunks: 1, NoEval: true})
	if out.Importance == "" || strings.Contains(strings.Join(out.Notes, "\n"), "no entry") {
		t.Errorf("with the importance %q, the notes are %q", out.Importance, out.Notes)
	}
}

func TestShortCalibrationTextIsRefusedOrUsedAsFarAsItGoes(t *testing.T) {
	tiny := testenv.WriteFile(t, "a.txt", strings.Repeat("7", 40))
	o := Options{Model: testmodel.Write(t, testmodel.Options{}), Calibration: tiny, NoEval: true}
	refused(t, o, "40 tokens", "512")
	o.Calibration, o.Chunks = sampleText(t), 50
	out := quantize(t, o)
	out.wantSaid(t, "2 of the 50")
	if chunks, _ := out.meta.Int("quantize.imatrix.chunks_count"); chunks != 2 {
		t.Errorf("the file records %d chunks", chunks)
	}
}

func TestFallbacksAndTrueBitsAreInThePlan(t *testing.T) {
	for columns, want := range map[int]struct {
		typ  string
		bits float64
	}{288: {"Q5_0", 5.5}, 896: {"Q5_0", 5.5}, 14: {"F16", 16}} {
		model := testmodel.Write(t, testmodel.Options{Width: 256, Layers: 1, FeedForward: columns, DType: "BF16"})
		out := quantize(t, Options{Model: model, Pure: true, Calibration: sampleText(t), NoEval: true})
		out.wantSaid(t, fmt.Sprintf("Q4_K falls back to %s (%g bits a weight, not 4.5) in 1 tensor: rows of %d",
			want.typ, want.bits, columns))
		for _, tensor := range out.Tensors {
			down := tensor.Name == "blk.0.ffn_down.weight"
			if down != (tensor.FallbackFrom == "Q4_K") || down && tensor.Type != want.typ {
				t.Errorf("with rows of %d the plan has %+v", columns, tensor)
			}
		}
		down, norms, others := float64(256*columns), float64(3*256), float64(256*(2*320+2*256+2*128+2*columns))
		bits := (want.bits*down + 32*norms + 4.5*others) / (down + norms + others)
		if math.Abs(out.BitsPerWeight-bits) > 1e-9 {
			t.Errorf("with rows of %d there are %g bits per weight, want %g", columns, out.BitsPerWeight, bits)
		}
	}
}

func TestDegenerateWeightsGiveAFiniteModel(t *testing.T) {
	o := wide
	o.Edit = func(tensors map[string]*testmodel.Tensor) {
		values := tensors["model.layers.0.mlp.up_proj.weight"].Values
		for row, v := range []float32{0, 1e-11, 1e-30} { // these also give ffn_down columns of no importance
			copy(values[row*256:], slices.Repeat([]float32{v}, 256))
		}
		values[3*256] = 3e4
	}
	model, text := testmodel.Write(t, o), sampleText(t)
	given := makeImatrix(t, model, text)
	types := []string{"Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"}
	for _, name := range types {
		for _, method := range []string{"rtn", "best"} {
			out := quantize(t, Options{
				Model: model, Type: name, Method: method, Pure: true, Imatrix: given, NoEval: true,
			})
			r, err := eval.Run(t.Context(), eval.Options{Model: out.Output, Text: text, Context: 32, Chunks: 1})
			if err != nil || !(r.PPL < 1e4) {
				t.Errorf("%s by %s has a perplexity of %g: %v", name, method, r.PPL, err)
			}
		}
	}
}

func TestAQuantizedSourceInShardsIsRequantizedOnlyIfAllowed(t *testing.T) {
	model := testmodel.Write(t, wide)
	given := madeUpImatrix(t, model, func(*imatrixfile.Matrix) {})
	whole := quantize(t, Options{Model: model, Type: "Q6_K", Method: "rtn", Imatrix: given, NoEval: true})
	dir := t.TempDir()
	var shards []string
	for part := range slices.Chunk(whole.tensors, (len(whole.tensors)+2)/3) {
		meta := &gguf.Metadata{}
		if len(shards) == 0 {
			meta = whole.meta.Clone()
		}
		meta.Set("split.no", uint16(len(shards)))
		meta.Set("split.count", uint16(3))
		meta.Set("split.tensors.count", int32(len(whole.tensors)))
		path := filepath.Join(dir, fmt.Sprintf("m-%05d-of-00003.gguf", len(shards)+1))
		shards = append(shards, content{meta, part, whole.data}.save(t, path))
	}
	o := Options{Model: shards[0], Type: "Q4_0", NoCalibration: true, NoEval: true}
	refused(t, o, "Q6_K", "--allow-requantize")
	o.AllowRequantize = true
	out := quantize(t, o)
	for _, key := range out.meta.Keys() {
		if strings.HasPrefix(key, "split.") || strings.HasPrefix(key, "quantize.imatrix.") {
			t.Errorf("the stale key %s was kept", key)
		}
	}
	o.Output = shards[2]
	_, err := Run(t.Context(), o)
	testenv.WantError(t, err, "same file")
	o.Model = whole.Output
	if !quantize(t, o).sameTensors(out.content) {
		t.Error("the shards give other tensors than the whole file")
	}
}

func TestOverrideBeatsPure(t *testing.T) {
	o := Options{
		Model: testmodel.Write(t, wide), Pure: true, NoCalibration: true, NoEval: true,
		TensorTypes: []string{`attn_[kv]\.=q8_0`, "attn_(q|v)=Q2_K"},
	}
	for _, tensor := range quantize(t, o).tensors {
		want := map[string]gguf.Type{
			"blk.0.attn_k.weight": gguf.Q8_0, "blk.0.attn_v.weight": gguf.Q8_0, "blk.0.attn_q.weight": gguf.Q2_K,
		}[tensor.Name]
		if want == gguf.F32 && len(tensor.Shape) == 2 {
			want = gguf.Q4_K
		}
		if tensor.Type != want {
			t.Errorf("%s is %s, want %s", tensor.Name, tensor.Type, want)
		}
	}
	o.TensorTypes = append(o.TensorTypes, "ffn_dwon=Q6_K")
	refused(t, o, "ffn_dwon", "matches no tensor")
}

func TestBytesDoNotDependOnThreadsOrKernels(t *testing.T) {
	defer simd.Use(simd.Current())
	model := testmodel.Write(t, wide)
	o := Options{
		Model: model, Method: "rtn", Imatrix: madeUpImatrix(t, model, func(*imatrixfile.Matrix) {}), NoEval: true,
		Output: filepath.Join(t.TempDir(), "out.gguf"),
		TensorTypes: []string{
			`attn_q\.=Q2_K`, `attn_k\.=Q3_K`, `attn_v\.=Q4_K`, "attn_output=Q5_K", "^output.weight=Q6_K",
			"ffn_gate=Q4_0", "ffn_up=Q4_1", "ffn_down=Q5_0", "token_embd=Q5_1",
		},
	}
	hashes := map[[32]byte][]string{}
	for _, level := range simd.Levels() {
		simd.Use(level)
		for _, o.Threads = range []int{1, 2, 7} {
			_, err := Run(t.Context(), o)
			testenv.Must(t, err)
			hash := sha256.Sum256(testenv.ReadFile(t, o.Output))
			hashes[hash] = append(hashes[hash], fmt.Sprint(level, " ", o.Threads))
		}
	}
	if len(hashes) != 1 {
		t.Errorf("the runs fall into groups: %q", slices.Collect(maps.Values(hashes)))
	}
}

func TestAnArchitectureThatCannotRunIsRoundedToNearest(t *testing.T) {
	model := testmodel.Write(t, wide)
	given := madeUpImatrix(t, model, func(*imatrixfile.Matrix) {})
	foreign := quantize(t, Options{Model: model, Type: "BF16", NoEval: true}).content
	for _, key := range foreign.meta.Keys() {
		if rest, ok := strings.CutPrefix(key, "llama."); ok {
			value, _ := foreign.meta.Get(key)
			foreign.meta.Delete(key)
			foreign.meta.Set("unheard."+rest, value)
		}
	}
	foreign.meta.Set("general.architecture", "unheard")
	path := foreign.save(t, filepath.Join(t.TempDir(), "foreign.gguf"))
	for _, file := range []string{"", given} {
		out := quantize(t, Options{Model: path, Imatrix: file})
		want := quantize(t, Options{
			Model: model, Method: "rtn", Imatrix: file, NoCalibration: file == "", NoEval: true,
		})
		uncalibrated := strings.Contains(out.said, "not calibrated")
		if !out.sameTensors(want.content) || out.Check != nil || uncalibrated != (file == "") {
			t.Errorf("with the imatrix %q the tensors differ from a Llama's, or the notes are %q", file, out.Notes)
		}
		out.wantSaid(t, "the method is rtn", "not checked", "unheard")
	}
	refused(t, Options{Model: path, Calibration: sampleText(t)}, "--imatrix", "unheard")
}
