package checkpoint

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

const indexName, singleName = "model.safetensors.index.json", "model.safetensors"

func safetensors(header, data string) string {
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header + data
}

// holding is a file with one F16 value, spelled as two letters, under each name.
func holding(value string, names ...string) string {
	var entries []string
	for i, name := range names {
		entry := fmt.Sprintf(`%q:{"dtype":"F16","shape":[1],"data_offsets":[%d,%d]}`, name, 2*i, 2*i+2)
		entries = append(entries, entry)
	}
	return safetensors("{"+strings.Join(entries, ",")+"}", strings.Repeat(value, len(names)))
}

func index(pairs ...string) string {
	files := map[string]string{}
	for pair := range slices.Chunk(pairs, 2) {
		files[pair[0]] = pair[1]
	}
	data, _ := json.Marshal(map[string]any{"weight_map": files})
	return string(data)
}

type files = map[string]string

func open(t *testing.T, held files) (*Checkpoint, error) {
	t.Helper()
	dir := t.TempDir()
	var names []string
	for name, content := range held {
		names = append(names, name)
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	layout, err := Locate(dir, names)
	if err != nil {
		return nil, err
	}
	c, err := layout.Open(t.Context(), nil)
	if err == nil {
		t.Cleanup(func() { _ = c.Close() })
	}
	return c, err
}

const first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"

func TestTheIndexRules(t *testing.T) {
	c, err := open(t, files{
		indexName:                  "\ufeff" + index("a", first, "b", "./"+second),
		first:                      holding("11", "a", "b"),
		second:                     holding("22", "a", "b", "stray"),
		"consolidated.safetensors": holding("cc", "a", "c"),
		singleName:                 "never opened",
	})
	if err != nil {
		t.Fatal(err)
	}
	if len(c.Tensors) != 2 || string(c.Tensors["a"].Data) != "11" || string(c.Tensors["b"].Data) != "22" ||
		!slices.Equal(c.Unlisted, []string{"stray"}) {
		t.Errorf("got %v, and unlisted %q", c.Tensors, c.Unlisted)
	}
}

func TestFindsWeightsWithoutAnIndex(t *testing.T) {
	for name, held := range map[string]files{
		"usual name": {
			singleName: holding("11", "a", "b"), "consolidated.safetensors": "x", "pytorch_model.bin": "x",
		},
		"another name": {
			"Weights.SAFETENSORS":   holding("11", "a", "b"),
			"._Weights.safetensors": "x", "adapter_model.safetensors": "x",
		},
		"set of shards": {first: holding("11", "a"), second: holding("22", "b"), "consolidated.safetensors": "x"},
	} {
		if c, err := open(t, held); err != nil || len(c.Tensors) != 2 {
			t.Errorf("%s: %v, %v", name, c, err)
		}
	}
}

func TestErrorsNameTheFileCauseAndRemedy(t *testing.T) {
	whole := holding("22", "b")
	sharded := func(content string) files {
		return files{indexName: index("a", first, "b", second), first: holding("11", "a"), second: content}
	}
	entry := func(fields string) files { return sharded(safetensors(`{"b":{`+fields+`}}`, "12345678")) }
	for name, c := range map[string]struct {
		held files
		want []string
	}{
		"missing shard": {
			files{indexName: index("a", first, "b", second), first: holding("11", "a")},
			[]string{second, "missing", "download"},
		},
		"missing tensor": {sharded(holding("22", "c")), []string{second, `no tensor "b"`, "download"}},
		"data cut":       {sharded(whole[:len(whole)-1]), []string{second, "cut short", "download"}},
		"header cut":     {sharded(whole[:20]), []string{second, "cut short", "download"}},
		"no bytes":       {sharded(""), []string{second, "is empty", "download"}},
		"LFS pointer": {
			sharded("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
			[]string{second, "Git LFS pointer (56 bytes)", "git lfs pull"},
		},
		"zip":         {sharded("PK\x03\x04 and so on"), []string{second, "not a safetensors"}},
		"huge header": {sharded("\xff\xff\xff\xff\xff\xff\xff\xff{}"), []string{second, "limit"}},
		"deep header": {
			sharded(safetensors(`{"b":`+strings.Repeat("[", 1<<20), "")), []string{second, "damaged header"},
		},
		"wrong size": {entry(`"dtype":"F32","shape":[3],"data_offsets":[0,8]`), []string{`"b"`, "do not fit"}},
		"shape wraps": {
			entry(`"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]`), []string{`"b"`, "impossible"},
		},
		"reversed range": {entry(`"dtype":"U8","shape":[1],"data_offsets":[4,0]`), []string{`"b"`, "no range"}},
		"overlap": {
			sharded(strings.Replace(holding("22", "b", "c"), "[2,4]", "[1,3]", 1)), []string{second, "overlap"},
		},
		"empty index":    {files{indexName: "{}"}, []string{indexName, "no tensors"}},
		"half a set":     {files{first: whole}, []string{second, "download"}},
		"tensor twice":   {files{first: whole, second: whole}, []string{first, second, "both"}},
		"two candidates": {files{"a.safetensors": whole, "b.safetensors": whole}, []string{"2 safetensors files"}},
		"bad pickle":     {files{"pytorch_model.bin": "x"}, []string{"pytorch_model.bin", "torch.save", "again"}},
		"nothing":        {files{"training_args.bin": "x"}, []string{"no weights"}},
	} {
		_, err := open(t, c.held)
		for _, part := range c.want {
			if err == nil || !strings.Contains(err.Error(), part) {
				t.Errorf("%s: got error %v, want one with %q", name, err, part)
			}
		}
	}
}

func TestIndexCannotLeaveTheFolder(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "outside.safetensors")
	if err := os.WriteFile(outside, []byte(holding("11", "a")), 0o644); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{
		outside, "../001/outside.safetensors", "a/../../001/outside.safetensors",
		`..\001\outside.safetensors`, "C:x", "", "a\x00b",
	} {
		_, err := open(t, files{indexName: index("a", name)})
		if err == nil || !strings.Contains(err.Error(), "not a file inside") {
			t.Errorf("%q: %v", name, err)
		}
	}
}

// checkSound reads a file and, if it is accepted, checks that every tensor can be read whole.
func checkSound(t interface{ Fatalf(string, ...any) }, file []byte) {
	tensors, _ := readSafetensors("file", bytes.NewReader(file), int64(len(file)))
	total := 0
	for name, tensor := range tensors {
		data, err := io.ReadAll(tensor.Section)
		total += len(data)
		if err != nil || int64(len(data)) != tensor.Section.Size() || total > len(file) {
			t.Fatalf("tensor %q lies outside the file or on another (%v)", name, err)
		}
		if kind, err := tensor.Type(); err == nil {
			size := kind.BlockBytes()
			for _, n := range tensor.Shape {
				size *= n
			}
			if size != len(data) {
				t.Fatalf("tensor %q of shape %v has %d bytes", name, tensor.Shape, len(data))
			}
		}
	}
}

func TestChangedDigitsGiveAnErrorOrASoundFile(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		file := []byte(holding("xx", "a", "b", "c"))
		for i := 8; i < len(file); i++ {
			if (file[i-1] == '[' || file[i-1] == ',') && file[i] != '"' && rapid.IntRange(0, 5).Draw(t, "change") == 5 {
				file[i] = rapid.ByteRange('0', '9').Draw(t, "digit")
			}
		}
		checkSound(t, file)
	})
}

func FuzzSafetensors(f *testing.F) {
	f.Add([]byte(holding("xx", "a", "b")))
	f.Add([]byte(safetensors(`{"__metadata__":{"k":"v"},"m":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]}}  `, "x")))
	f.Fuzz(func(t *testing.T, file []byte) { checkSound(t, file) })
}
