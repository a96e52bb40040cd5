package imatrixfile

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

const (
	denseName  = "blk.0.attn_q.weight"
	expertName = "blk.0.ffn_up_exps.weight"
)

// example is what the files in testdata hold. They stand for files that users
// have, and are never written again.
func example() *Matrix {
	return &Matrix{
		Entries: []Entry{
			{denseName, 4, []float32{8, 0, 20, 2}, []float32{8}},
			{expertName, 2, []float32{16, 24, 0, 0, 1, 8}, []float32{8, 0, 2}},
		},
		Datasets: []string{"prose.txt", "code.txt"}, Chunks: 2, ChunkSize: 4,
		Tokens: []int32{1, 2, 3, 4, 70000, 6, 7, 0}, Vocabulary: "0123abcd",
	}
}

func fixture(t testing.TB, name string) []byte {
	data, err := os.ReadFile(filepath.Join("testdata", name))
	testenv.Must(t, err)
	return data
}

func readBytes(t *testing.T, data []byte) (*Matrix, error) {
	path := filepath.Join(t.TempDir(), "matrix")
	testenv.Must(t, os.WriteFile(path, data, 0o666))
	return Read(path)
}

func TestVersion1FilesOpenWhole(t *testing.T) {
	for name, want := range map[string]*Matrix{
		"version1.gguf": example(),
		"version1.dat": {
			Entries: []Entry{
				{denseName, 4, []float32{2, 0, 5, 0.5}, []float32{2}},
				{expertName, 6, []float32{4, 6, 2, 2, 1, 8}, []float32{2}},
			},
			Datasets: []string{"prose.txt, code.txt"}, Chunks: 2, Legacy: true,
		},
	} {
		got, err := readBytes(t, fixture(t, name))
		testenv.Must(t, err)
		want.Path = got.Path
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s holds\n%+v, want\n%+v", name, got, want)
		}
	}
}

func TestWritersGiveTheVersion1Files(t *testing.T) {
	for name, write := range map[string]func(string) error{
		"version1.gguf": example().WriteGGUF, "version1.dat": example().WriteDat,
	} {
		path := filepath.Join(t.TempDir(), name)
		testenv.Must(t, write(path))
		if got, _ := os.ReadFile(path); !bytes.Equal(got, fixture(t, name)) {
			t.Errorf("%s differs", name)
		}
	}
}

func TestGGUFAlwaysNamesADataset(t *testing.T) {
	m, path := example(), filepath.Join(t.TempDir(), "matrix")
	m.Datasets = nil
	testenv.Must(t, m.WriteGGUF(path))
	got, err := Read(path)
	testenv.Must(t, err)
	if !slices.Equal(got.Datasets, []string{"unknown"}) {
		t.Errorf("datasets %q", got.Datasets)
	}
}

func TestAnUnreachedExpertWeighsEvenly(t *testing.T) {
	for _, name := range []string{"version1.gguf", "version1.dat"} {
		m, err := Read(filepath.Join("testdata", name))
		testenv.Must(t, err)
		e, err := m.Entry(expertName).For(gguf.TensorInfo{Shape: []int{2, 5, 3}})
		testenv.Must(t, err)
		for expert, want := range [][]float32{{2, 3}, {1, 1}, {0.5, 4}} {
			if got := e.Weights(expert); !slices.Equal(got, want) || (e.Counts[expert] == 0) != (expert == 1) {
				t.Errorf("%s, expert %d: %v over %v tokens, want %v", name, expert, got, e.Counts[expert], want)
			}
		}
		if m.Entry("blk.1.attn_q.weight") != nil {
			t.Error("found an entry that is not there")
		}
	}
}

func TestAnotherModelsShapeIsRefused(t *testing.T) {
	m := example()
	_, err := m.Entry(denseName).For(gguf.TensorInfo{Shape: []int{2, 2}})
	testenv.WantError(t, err, denseName, "4 columns", "has 2 columns")
	_, err = m.Entry(expertName).For(gguf.TensorInfo{Shape: []int{3, 5, 2}})
	testenv.WantError(t, err, expertName, "3 experts of 2", "2 experts of 3")
}

func TestBadValuesNameTheTensor(t *testing.T) {
	for _, bad := range []float32{float32(math.NaN()), float32(math.Inf(1)), -1} {
		for name, old := range map[string][]float32{"version1.gguf": {16, 24}, "version1.dat": {4, 6}} {
			damaged := bytes.Replace(fixture(t, name), appendFloats(nil, old), appendFloats(nil, []float32{0, bad}), 1)
			_, err := readBytes(t, damaged)
			testenv.WantError(t, err, expertName, fmt.Sprint(bad), "column 1")
		}
		m, dir := example(), t.TempDir()
		m.Entries[0].Counts[0] = bad
		testenv.WantError(t, m.WriteGGUF(filepath.Join(dir, "a")), denseName)
		testenv.WantError(t, m.WriteDat(filepath.Join(dir, "b")), denseName)
		if left, _ := os.ReadDir(dir); len(left) > 0 {
			t.Errorf("left %v", left)
		}
	}
}

func TestOddGGUFFilesAreExplained(t *testing.T) {
	type content struct {
		*gguf.Metadata
		tensors []gguf.TensorInfo
	}
	for want, change := range map[string]func(*content){
		"version 2, and this release reads version 1": func(c *content) {
			c.Set(keyVersion, uint32(2))
			c.Set(keyTokens, "packed")
		},
		"no valid zq.imatrix.version":    func(c *content) { c.Delete(keyVersion) },
		"not an importance matrix":       func(c *content) { c.Set(keyType, "model") },
		"imatrix.chunk_size is missing":  func(c *content) { c.Delete(keyChunkSize) },
		"1 tokens are not 2 chunks of 4": func(c *content) { c.Set(keyTokens, []int32{1}) },
		"negative token": func(c *content) {
			c.Set(keyTokens, []int32{0, 0, 0, 0, 0, 0, 0, -1})
		},
		`"blk.0.attn_q.weight" lacks`: func(c *content) { c.tensors = c.tensors[1:] },
		"is F16, not F32":             func(c *content) { c.tensors[0].Type = gguf.F16 },
		"4 sums for 2 experts":        func(c *content) { c.tensors[1].Shape = []int{1, 2} },
		"0 entries":                   func(c *content) { c.tensors = nil },
	} {
		file, err := gguf.Open("testdata/version1.gguf")
		testenv.Must(t, err)
		c := content{file.Metadata(), file.Tensors()}
		testenv.Must(t, file.Close())
		change(&c)
		path := filepath.Join(t.TempDir(), "odd.gguf")
		writer, err := gguf.Create(path, c.Metadata, c.tensors)
		testenv.Must(t, err)
		for _, tensor := range c.tensors {
			_, err := writer.Write(make([]byte, tensor.Bytes()))
			testenv.Must(t, err)
		}
		testenv.Must(t, writer.Commit())
		_, err = Read(path)
		testenv.WantError(t, err, path, want)
	}
}

func TestOtherFilesAreExplained(t *testing.T) {
	dat := string(fixture(t, "version1.dat"))
	for data, want := range map[string]string{
		"":                    "not an importance matrix",
		"Once upon a time...": "not an importance matrix",
		"version https://git-lfs.github.com/spec/v1\n": "git lfs pull",
		dat[:50]:  "entry 1 of 2",
		dat + dat: "left over",
		"\x01\x00\x00\x00\x01\x00\x00\x00a\x01\x00\x00\x00\xff\xff\xff\x7f": "ends 8589934588 bytes early",
	} {
		_, err := readBytes(t, []byte(data))
		testenv.WantError(t, err, want)
	}
	_, err := Read(t.TempDir())
	testenv.WantError(t, err, "not an ordinary file")
	m, err := readBytes(t, []byte(dat[:len(dat)-8-len("prose.txt, code.txt")]))
	if err != nil || len(m.Entries) != 2 || m.Chunks != 0 {
		t.Errorf("without a trailer: %+v, %v", m, err)
	}
}

func TestWeightsSurviveAnyChainOfForms(t *testing.T) {
	path := filepath.Join(t.TempDir(), "matrix")
	rapid.Check(t, func(t *rapid.T) {
		columns, experts := rapid.IntRange(1, 20).Draw(t, "columns"), rapid.IntRange(1, 3).Draw(t, "experts")
		whole := func(low, count int) []float32 {
			value := rapid.Map(rapid.IntRange(low, 1e6), func(n int) float32 { return float32(n) })
			return rapid.SliceOfN(value, count, count).Draw(t, "values")
		}
		original := Entry{"w", columns, whole(0, columns*experts), whole(1, experts)}
		m := &Matrix{Entries: []Entry{original}, Chunks: 3, ChunkSize: rapid.IntRange(1, 4096).Draw(t, "chunk size")}
		writer := rapid.SampledFrom([]func(*Matrix, string) error{(*Matrix).WriteGGUF, (*Matrix).WriteDat})
		for _, write := range rapid.SliceOfN(writer, 1, 3).Draw(t, "forms") {
			testenv.Must(t, write(m, path))
			var err error
			m, err = Read(path)
			testenv.Must(t, err)
		}
		e, err := m.Entry("w").For(gguf.TensorInfo{Shape: []int{columns, 7, experts}})
		testenv.Must(t, err)
		for i, sum := range original.Sums {
			got, want := e.Weights(i / columns)[i%columns], sum/original.Counts[i/columns]
			if math.Abs(float64(got-want)) > 1e-6*float64(want) {
				t.Fatalf("value %d is %v, want %v", i, got, want)
			}
		}
	})
}

func FuzzRead(f *testing.F) {
	f.Add(fixture(f, "version1.gguf"))
	f.Add(fixture(f, "version1.dat"))
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := readBytes(t, data)
		if err != nil {
			return
		}
		merged, err := Merge([]*Matrix{m}, nil)
		testenv.Must(t, err)
		for _, e := range m.Entries {
			for expert := range e.Counts {
				weights := e.Weights(expert)
				if !sound(slices.Min(weights)) || !sound(slices.Max(weights)) ||
					!slices.Equal(weights, merged.Entry(e.Name).Weights(expert)) {
					t.Errorf("%q has the weights %v", e.Name, weights)
				}
			}
		}
	})
}
