package imatrixfile

import (
	"math"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

func TestMergeAddsAndJoins(t *testing.T) {
	const extraName = "blk.1.attn_q.weight"
	first, second := example(), &Matrix{
		Entries: []Entry{
			{extraName, 1, []float32{3}, []float32{4}},
			{expertName, 2, []float32{1, 2, 3, 4, 5, 6}, []float32{1, 4, 3}},
		},
		Datasets: []string{"code.txt", "chat.txt"}, Chunks: 1, ChunkSize: 4,
		Tokens: []int32{9, 8, 7, 6}, Vocabulary: "0123abcd",
	}
	got, err := Merge([]*Matrix{first, second}, func(e job.Event) { t.Errorf("reported %v", e) })
	testenv.Must(t, err)
	want := &Matrix{
		Entries: []Entry{
			first.Entries[0], {expertName, 2, []float32{17, 26, 3, 4, 6, 14}, []float32{9, 4, 5}}, second.Entries[0],
		},
		Datasets: []string{"prose.txt", "code.txt", "chat.txt"}, Chunks: 3, ChunkSize: 4,
		Tokens: []int32{1, 2, 3, 4, 70000, 6, 7, 0, 9, 8, 7, 6}, Vocabulary: "0123abcd",
	}
	if !reflect.DeepEqual(got, want) || !reflect.DeepEqual(first, example()) {
		t.Errorf("got\n%+v, want\n%+v; the first part is now\n%+v", got, want, first)
	}
}

func TestMergeSaysWhyItDropsTokens(t *testing.T) {
	for want, change := range map[string]func(*Matrix){
		"b.gguf has none":          func(m *Matrix) { m.Tokens = nil },
		"4 tokens and b.gguf of 8": func(m *Matrix) { m.Chunks, m.ChunkSize = 1, 8 },
		"different vocabularies":   func(m *Matrix) { m.Vocabulary = "other" },
	} {
		second := example()
		second.Path = "b.gguf"
		change(second)
		var events []job.Event
		got, err := Merge([]*Matrix{example(), second}, func(e job.Event) { events = append(events, e) })
		testenv.Must(t, err)
		if got.Tokens != nil || len(events) != 1 || !events[0].Warning || !strings.Contains(events[0].Message, want) {
			t.Errorf("tokens %v and events %v, want a warning with %q", got.Tokens, events, want)
		}
	}
}

func TestMergeRefusesOtherShapesAndOverflow(t *testing.T) {
	first, second := example(), example()
	first.Path, second.Path = "a.gguf", "b.gguf"
	second.Entries[1].Columns, second.Entries[1].Counts = 3, []float32{1, 1}
	_, err := Merge([]*Matrix{first, second}, nil)
	testenv.WantError(t, err, expertName, "3 experts of 2 columns in a.gguf", "2 experts of 3 columns in b.gguf")

	first.Entries[0].Sums[0] = math.MaxFloat32
	_, err = Merge([]*Matrix{first, first}, nil)
	testenv.WantError(t, err, denseName, "+Inf")
}

func TestDatPartWeighsAsItWouldInGGUF(t *testing.T) {
	// Three times the text of the example, routed alike, with other activations.
	twin := &Matrix{Chunks: 6, ChunkSize: 4, Entries: []Entry{
		{denseName, 4, []float32{120, 96, 12, 6}, []float32{24}},
		{expertName, 2, []float32{48, 168, 0, 0, 15, 48}, []float32{24, 0, 6}},
	}}
	path := filepath.Join(t.TempDir(), "twin.dat")
	testenv.Must(t, twin.WriteDat(path))
	dat, err := Read(path)
	testenv.Must(t, err)
	want := []Entry{
		{denseName, 4, []float32{128, 96, 32, 8}, []float32{32}},
		{expertName, 2, []float32{64, 192, 0, 0, 16, 56}, []float32{32, 0, 8}},
	}
	for _, parts := range [][]*Matrix{{example(), twin}, {example(), dat}, {dat, example()}} {
		got, err := Merge(parts, nil)
		testenv.Must(t, err)
		if !reflect.DeepEqual(got.Entries, want) || got.Chunks != 8 || got.ChunkSize != 4 || got.Legacy {
			t.Errorf("got %+v, want %v", got, want)
		}
	}

	other, err := Read("testdata/version1.dat")
	testenv.Must(t, err)
	got, err := Merge([]*Matrix{other, dat}, nil)
	testenv.Must(t, err)
	if weights := got.Entry(denseName).Weights(0); !slices.Equal(weights, []float32{4, 3, 1, 0.25}) || !got.Legacy {
		t.Errorf("two .dat parts give %v", weights)
	}
}
