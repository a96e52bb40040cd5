package imatrix

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// digits returns a text in which each byte is a token, whose id is that byte.
func digits(count int) string {
	random, text := rand.New(rand.NewPCG(1, 1)), make([]byte, count)
	for i := range text {
		text[i] = "0123456789"[random.IntN(10)]
	}
	return string(text)
}

// written is a run's result, the file as read back, and the messages.
type written struct {
	Result
	matrix *imatrixfile.Matrix
	said   string
}

func run(t *testing.T, o Options) (w written) {
	t.Helper()
	if o.Output == "" {
		o.Output = filepath.Join(t.TempDir(), "out.gguf")
	}
	o.Progress = func(e job.Event) { w.said += e.Message }
	var err error
	w.Result, err = Run(t.Context(), o)
	testenv.Must(t, err)
	w.matrix, err = imatrixfile.Read(o.Output)
	testenv.Must(t, err)
	return w
}

// refused checks that a run fails, and leaves no file.
func refused(t *testing.T, o Options, parts ...string) {
	t.Helper()
	dir := t.TempDir()
	o.Output = filepath.Join(dir, "out.gguf")
	_, err := Run(t.Context(), o)
	testenv.WantError(t, err, parts...)
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("a failed run left %v", left)
	}
}

func near(a, b float32) bool { return math.Abs(float64(a-b)) <= 1e-4*math.Abs(float64(b)) }

func sameWeights(t *testing.T, got, want *imatrixfile.Matrix) {
	t.Helper()
	if len(got.Entries) != len(want.Entries) || got.Chunks != want.Chunks {
		t.Fatalf("%d entries from %d chunks, want %d from %d",
			len(got.Entries), got.Chunks, len(want.Entries), want.Chunks)
	}
	for _, e := range want.Entries {
		if other := got.Entry(e.Name); other == nil || !slices.EqualFunc(other.Weights(0), e.Weights(0), near) {
			t.Errorf("%s differs", e.Name)
		}
	}
}

func TestFirstBlockMatchesSumsFromTheWeights(t *testing.T) {
	const width, length, chunks = 64, 600, 2 // a chunk is more than one batch
	text, weights := digits(length*chunks+7), testmodel.Weights(testmodel.Options{})
	want := make([]float32, width)
	for _, token := range []byte(text[:length*chunks]) {
		row := weights["model.embed_tokens.weight"].Values[int(token)*width:][:width]
		var squares float64
		for _, v := range row {
			squares += float64(v) * float64(v)
		}
		for i, scale := range weights["model.layers.0.input_layernorm.weight"].Values {
			want[i] += float32(math.Pow(float64(row[i]*scale), 2) / (squares/width + 1e-5))
		}
	}
	model := testmodel.Write(t, testmodel.Options{})
	w := run(t, Options{Model: model, Text: testenv.WriteFile(t, "a.txt", text), Context: length})
	for _, name := range []string{"blk.0.attn_q.weight", "blk.0.attn_k.weight", "blk.0.attn_v.weight"} {
		if got := w.matrix.Entry(name).Sums; !slices.EqualFunc(got, want, near) {
			t.Errorf("%s has the sums %v, want %v", name, got, want)
		}
	}
	for _, e := range w.matrix.Entries {
		if !slices.Equal(e.Counts, []float32{length * chunks}) {
			t.Errorf("%s counts %v tokens", e.Name, e.Counts)
		}
	}
	if w.Entries != 2*7+1 || w.Chunks != chunks || w.Context != length ||
		w.StoredTokens != length*chunks || !strings.Contains(w.said, "--no-tokens") {
		t.Errorf("the result is %+v, and the messages %q", w.Result, w.said)
	}
	if got := string(w.matrix.Tokens); got != text[:length*chunks] {
		t.Errorf("the stored tokens spell %q", got)
	}
}

func TestShardsMergedInOrderEqualTheWhole(t *testing.T) {
	for _, architecture := range []string{"qwen3", "gpt2"} {
		o := Options{
			Model: testmodel.Write(t, testmodel.Options{Architecture: architecture, Tied: true}),
			Text:  testenv.WriteFile(t, "a.txt", digits(400)), Context: 32, Chunks: 7,
		}
		whole := run(t, o)
		var parts []string
		for o.Shard, o.Shards = 1, 3; o.Shard <= 3; o.Shard++ {
			parts = append(parts, run(t, o).Output)
		}
		merged := run(t, Options{Merge: parts})
		sameWeights(t, merged.matrix, whole.matrix)
		if merged.StoredTokens != 7*32 || !slices.Equal(merged.matrix.Tokens, whole.matrix.Tokens) {
			t.Errorf("%s: the merged tokens differ from the whole's", architecture)
		}
		if w := run(t, Options{Merge: parts, NoTokens: true}); w.matrix.Tokens != nil {
			t.Error("a merge with NoTokens stored tokens")
		}
		if w := run(t, Options{Merge: []string{parts[0], parts[0]}}); !strings.Contains(w.said, "more than once") {
			t.Errorf("merging a file with itself said %q", w.said)
		}
		o.Shards = 8
		refused(t, o, "7 chunks", "8 shards")
	}
}

func TestFormatsAndThreadCountsAgree(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{FeedForward: 1280})
	o := Options{Model: model, Text: testenv.WriteFile(t, "a.txt", digits(100)), Context: 32}
	o.Threads = 1
	usual := run(t, o)
	o.Threads = 3
	if !bytes.Equal(testenv.ReadFile(t, run(t, o).Output), testenv.ReadFile(t, usual.Output)) {
		t.Error("the file depends on the number of threads")
	}
	o.Output = filepath.Join(t.TempDir(), "old.DAT")
	dat := run(t, o)
	sameWeights(t, dat.matrix, usual.matrix)
	if dat.Format != "dat" || dat.StoredTokens != 0 || bytes.HasPrefix(testenv.ReadFile(t, o.Output), []byte("GGUF")) {
		t.Errorf("a .dat name gave %+v", dat.Result)
	}
	o.Format, o.NoTokens = "GGUF", true
	bare := run(t, o)
	sameWeights(t, bare.matrix, usual.matrix)
	data := testenv.ReadFile(t, o.Output)
	if !bytes.HasPrefix(data, []byte("GGUF")) || bare.matrix.Tokens != nil || bare.said != "" {
		t.Errorf("without tokens the result is %+v, and the messages %q", bare.Result, bare.said)
	}
}

func TestOverflowNamesTheTensor(t *testing.T) {
	for stored, want := range map[string]string{
		"model.layers.1.mlp.up_proj.weight": "blk.1.ffn_down.weight",
		"model.norm.weight":                 "output.weight",
	} {
		overflow := func(tensors map[string]*testmodel.Tensor) { tensors[stored].Values[0] = 1e30 }
		model := testmodel.Write(t, testmodel.Options{Edit: overflow})
		text := testenv.WriteFile(t, "a.txt", digits(32))
		refused(t, Options{Model: model, Text: text, Context: 32}, want, "overflows")
	}
}

func TestShortTextGivesTheCounts(t *testing.T) {
	o := Options{Model: testmodel.Write(t, testmodel.Options{}), Text: testenv.WriteFile(t, "a.txt", digits(40))}
	refused(t, o, "40 tokens", "512")
	o.Context, o.Chunks = 16, 9
	if w := run(t, o); w.Chunks != 2 || w.matrix.Chunks != 2 || !strings.Contains(w.said, "2 of the 9") {
		t.Errorf("the file records %d chunks, and the messages are %q", w.matrix.Chunks, w.said)
	}
}

func TestEncodingsAndLineEndingsGiveTheSameTokens(t *testing.T) {
	const line = "Grüße from the café, 日本語 🙂"
	model, clean := testmodel.Write(t, testmodel.Options{}), strings.Repeat(line+"\n", 4)
	windows := "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n")
	var little, big []byte
	for _, unit := range utf16.Encode([]rune(windows)) {
		little, big = append(little, byte(unit), byte(unit>>8)), append(big, byte(unit>>8), byte(unit))
	}
	of := func(name, content string) Options {
		return Options{Model: model, Text: testenv.WriteFile(t, name, content), Context: 16}
	}
	want := run(t, of("clean.txt", clean)).matrix
	for name, content := range map[string]string{
		"windows.txt": windows, "little.txt": string(little), "big.txt": string(big),
		"rows.jsonl": "\ufeff" + strings.Repeat(fmt.Sprintf("{\"text\": \"%s\"}\r\n\r\n", line), 4),
	} {
		got := run(t, of(name, content)).matrix
		sameWeights(t, got, want)
		if !slices.Equal(got.Tokens, want.Tokens) {
			t.Errorf("%s gives other tokens", name)
		}
	}
	refused(t, of("latin.txt", clean+"caf\xe9\n"), "latin.txt", "line 5")
	refused(t, of("cut.jsonl", "{\"text\": \"a\"}\n\n{\"text\": \n"), "cut.jsonl", "line 3")

	chat := of("chat.jsonl", `{"messages": [{"role": "user", "content": "123"}]}`)
	chat.Context = 7
	const user = 316
	turn := []int32{testmodel.TurnStart, user, '\n', '1', '2', '3', testmodel.TurnEnd}
	if got := run(t, chat).matrix.Tokens; !slices.Equal(got, turn) {
		t.Errorf("a chat row gives the tokens %v", got)
	}
}

func TestInputsAndOlderOutputsSurvive(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	o := Options{Model: model, Text: testenv.WriteFile(t, "a.txt", digits(64)), Context: 16}
	for _, o.Output = range []string{o.Text, filepath.Join(o.Model, "model.safetensors")} {
		_, err := Run(t.Context(), o)
		testenv.WantError(t, err, "same file")
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	o.Output, o.Progress = testenv.WriteFile(t, "out.gguf", "older"), func(job.Event) { cancel() }
	if _, err := Run(ctx, o); !errors.Is(err, context.Canceled) || string(testenv.ReadFile(t, o.Output)) != "older" {
		t.Errorf("a cancelled run gave %v, or changed the older file", err)
	}
}
