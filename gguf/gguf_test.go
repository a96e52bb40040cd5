package gguf

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

// pack spells out a file without the encoder. A string gets its length in front.
func pack(parts ...any) []byte {
	var data []byte
	for _, part := range parts {
		if text, ok := part.(string); ok {
			data = append(binary.LittleEndian.AppendUint64(data, uint64(len(text))), text...)
			continue
		}
		var err error
		data, err = binary.Append(data, binary.LittleEndian, part)
		if err != nil {
			panic(err)
		}
	}
	return data
}

// header gives a file's start and then parts, padded to 32 bytes.
func header(tensors, keys uint64, parts ...any) []byte {
	data := append(pack([]byte("GGUF"), uint32(3), tensors, keys), pack(parts...)...)
	return append(data, make([]byte, -len(data)&31)...)
}

func vector(name string, length uint64, kind Type, offset uint64) []byte {
	return pack(name, uint32(1), length, kind, offset)
}

func sample() []byte {
	return append(header(2, 3,
		"name", uint32(8), "tiny",
		"ids", uint32(9), uint32(5), uint64(2), int32(-1), int32(7),
		"nested", uint32(9), uint32(9), uint64(1), uint32(8), uint64(1), "x",
		"a", uint32(2), uint64(3), uint64(1), uint32(0), uint64(0),
		vector("b", 16, F16, 32),
	), pack([]float32{1, 2, 3}, make([]byte, 20), bytes.Repeat([]byte{9}, 32))...)
}

func write(t testenv.Failer, path string, meta *Metadata, tensors []TensorInfo, data []byte, step int) {
	t.Helper()
	w, err := Create(path, meta, tensors)
	testenv.Must(t, err)
	defer w.Abort()
	for piece := range slices.Chunk(data, step) {
		_, err := w.Write(piece)
		testenv.Must(t, err)
	}
	testenv.Must(t, w.Commit())
}

func TestWritesTheSpecifiedBytes(t *testing.T) {
	var meta Metadata
	meta.Set("name", "tiny")
	meta.Set("ids", []int32{-1, 7})
	meta.Set("nested", []any{[]string{"x"}})
	path := filepath.Join(t.TempDir(), "out.gguf")
	data := pack([]float32{1, 2, 3}, bytes.Repeat([]byte{9}, 32))
	write(t, path, &meta, []TensorInfo{{"a", F32, []int{3, 1}}, {"b", F16, []int{16}}}, data, 5)
	if got, _ := os.ReadFile(path); !bytes.Equal(got, sample()) {
		t.Errorf("got\n%x\nwant\n%x", got, sample())
	}
}

func scalarOrSlice[T any](g *rapid.Generator[T]) *rapid.Generator[any] {
	return rapid.OneOf(g.AsAny(), rapid.SliceOfN(g, 0, 5).AsAny())
}

func TestRoundTrip(t *testing.T) {
	values := rapid.OneOf(
		scalarOrSlice(rapid.Uint8()), scalarOrSlice(rapid.Int8()),
		scalarOrSlice(rapid.Uint16()), scalarOrSlice(rapid.Int16()),
		scalarOrSlice(rapid.Uint32()), scalarOrSlice(rapid.Int32()),
		scalarOrSlice(rapid.Uint64()), scalarOrSlice(rapid.Int64()),
		scalarOrSlice(rapid.Float32()), scalarOrSlice(rapid.Float64()),
		scalarOrSlice(rapid.Bool()), scalarOrSlice(rapid.String()),
		rapid.Just[any]([]any{[]uint8{1}, []any{[]string{"\xff"}, []any{}}}),
	)
	path := filepath.Join(t.TempDir(), "out.gguf")
	rapid.Check(t, func(t *rapid.T) {
		meta := &Metadata{}
		meta.Set(alignmentKey, uint32(1)<<rapid.IntRange(0, 12).Draw(t, "alignment"))
		for i, value := range rapid.SliceOfN(values, 0, 12).Draw(t, "values") {
			meta.Set(fmt.Sprint("key", 100-i), value)
		}
		var tensors []TensorInfo
		var data []byte
		kinds := rapid.SampledFrom([]Type{F32, BF16, I8, Q4_0, Q6_K, IQ2_XS})
		for i, kind := range rapid.SliceOfN(kinds, 0, 4).Draw(t, "types") {
			tensor := TensorInfo{fmt.Sprint("t", i), kind, rapid.SliceOfN(rapid.IntRange(0, 3), 1, 4).Draw(t, "shape")}
			tensor.Shape[0] *= kind.BlockSize()
			tensors = append(tensors, tensor)
			for n := range tensor.Bytes() {
				data = append(data, byte(n%251)+byte(i)+1)
			}
		}
		write(t, path, meta, tensors, data, rapid.IntRange(1, 500).Draw(t, "step"))

		file, err := Open(path)
		testenv.Must(t, err)
		defer func() { testenv.Must(t, file.Close()) }()
		if !reflect.DeepEqual(file.Metadata(), meta) || !reflect.DeepEqual(file.Tensors(), tensors) {
			t.Fatalf("read %#v and %v", file.Metadata(), file.Tensors())
		}
		var got []byte
		for _, tensor := range tensors {
			part, err := file.Data(tensor.Name)
			testenv.Must(t, err)
			got = append(got, part...)
		}
		info, err := os.Stat(path)
		testenv.Must(t, err)
		if size, _ := Size(meta, tensors); size != info.Size() || !bytes.Equal(got, data) {
			t.Fatalf("Size is %d for %d bytes, or the data differ", size, info.Size())
		}
	})
}

func TestRewritesAnotherWritersHeaderExactly(t *testing.T) {
	data, err := os.ReadFile(testenv.Data(t, "vocab/ggml-vocab-gpt-2.gguf"))
	testenv.Must(t, err)
	c, err := parse(data)
	testenv.Must(t, err)
	p, err := newPlan(c.meta, c.tensors)
	testenv.Must(t, err)
	if !bytes.HasPrefix(p.header[8:], data[8:]) {
		t.Error("the header changed")
	}
}

func TestRefusesBadFiles(t *testing.T) {
	const huge = uint64(1) << 62
	body := make([]byte, 64)
	for name, c := range map[string]struct {
		file []byte
		want string
	}{
		"empty":         {nil, "is empty"},
		"LFS pointer":   {[]byte("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"},
		"web page":      {[]byte("\n<!DOCTYPE html>"), "web page"},
		"other":         {[]byte("PK\x03\x04"), "not a GGUF"},
		"GGML":          {[]byte("tjgg...."), "before GGUF"},
		"version 1":     {[]byte("GGUF\x01\x00\x00\x00"), "version 1"},
		"version 4":     {[]byte("GGUF\x04\x00\x00\x00"), "version 4"},
		"big-endian":    {[]byte("GGUF\x00\x00\x00\x03"), "big-endian"},
		"tensor count":  {header(huge, 0), "cut short"},
		"key count":     {header(0, math.MaxUint64), "cut short"},
		"too many keys": {header(0, maxKeys+1, make([]byte, 20*maxKeys)), "limits"},
		"string length": {header(0, 1, "k", kindString, huge), "cut short"},
		"array length":  {header(0, 1, "k", kindArray, kindUint64, huge), "cut short"},
		"value type":    {header(0, 1, "k", uint32(13)), "type 13"},
		"empty key":     {header(0, 1, "", kindUint64, huge), "0 bytes"},
		"key twice":     {header(0, 2, "k", kindBool, true, "k", kindBool, true), "twice"},
		"nesting":       {header(0, 1, "k", kindArray, bytes.Repeat(pack(kindArray, uint64(1)), 1000)), "nested"},
		"alignment 0":   {header(0, 1, alignmentKey, kindUint32, uint32(0)), "power of two"},
		"alignment 24":  {header(0, 1, alignmentKey, kindUint32, uint32(24)), "power of two"},
		"dimensions":    {header(1, 0, "t", uint32(1<<31), body), "dimensions"},
		"shape overflows": {header(1, 0, "t", uint32(2), uint64(1<<32), uint64(1<<32), F32, uint64(0)),
			"impossible shape"},
		"retired type":     {header(1, 0, vector("t", 32, 31, 0)), "unknown type 31"},
		"part of a block":  {header(1, 0, vector("t", 33, Q8_0, 0)), "blocks of 32"},
		"tensor twice":     {header(2, 0, vector("t", 0, F32, 0), vector("t", 0, F32, 0)), "twice"},
		"offset wraps":     {append(header(1, 0, vector("t", 8, F32, math.MaxUint64-31)), body...), "cut short"},
		"offset unaligned": {append(header(1, 0, vector("t", 1, F32, 4)), body...), "alignment"},
		"tensors overlap": {append(header(2, 0, vector("a", 1, F32, 32), vector("b", 9, F32, 0)), body...),
			"overlap"},
		"last byte is lost": {sample()[:len(sample())-1], `tensor "b"`},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "bad.gguf")
			testenv.Must(t, os.WriteFile(path, c.file, 0o644))
			_, err := Open(path)
			testenv.WantError(t, err, "bad.gguf")
			testenv.WantError(t, fmt.Errorf("%s", strings.TrimPrefix(fmt.Sprint(err), path)), c.want)
		})
	}
}

func TestEveryPrefixIsCutShort(t *testing.T) {
	file := sample()
	for size := range len(file) {
		_, err := parse(file[:size])
		testenv.WantError(t, err, "cut short")
	}
	file[4] = 2
	if c, err := parse(file); err != nil || c.version != 2 {
		t.Errorf("version 2: %v", err)
	}
}

func TestWriterRefusesMisuse(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "out.gguf")
	for value, want := range map[any]string{1: "Go int", nil: "Go <nil>"} {
		var meta Metadata
		meta.Set("key", value)
		_, err := Create(path, &meta, nil)
		testenv.WantError(t, err, want)
	}
	for size, want := range map[int]string{7: "7 of its 8 bytes", 9: "closed"} {
		w, err := Create(path, nil, []TensorInfo{{"t", F32, []int{2}}})
		testenv.Must(t, err)
		if _, err := w.Write(make([]byte, size)); (err != nil) != (size > 8) {
			t.Errorf("writing %d bytes: %v", size, err)
		}
		testenv.WantError(t, w.Commit(), want)
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("%v is left behind", left)
	}
}

func TestShards(t *testing.T) {
	dir := t.TempDir()
	var paths []string
	shard := func(i int, tensor string) {
		var meta Metadata
		meta.Set("split.no", uint16(i))
		meta.Set("split.count", uint16(3))
		meta.Set("split.tensors.count", int32(3))
		write(t, paths[i], &meta, []TensorInfo{{tensor, I8, []int{1}}}, []byte{byte(i)}, 1)
	}
	for i := range 3 {
		paths = append(paths, filepath.Join(dir, fmt.Sprintf("m-%05d-of-00003.gguf", i+1)))
		shard(i, fmt.Sprint("t", i))
	}
	for _, path := range paths {
		file, err := Open(path)
		testenv.Must(t, err)
		last, err := file.Data("t2")
		testenv.Must(t, err)
		number, _ := file.Metadata().Int("split.no")
		if number != 0 || last[0] != 2 || len(file.Tensors()) != 3 || !slices.Equal(file.Paths(), paths) {
			t.Errorf("%s opens as %v with %v", path, file.Paths(), file.Tensors())
		}
		testenv.Must(t, file.Close())
		_, err = file.Data("t2")
		testenv.WantError(t, err, "closed")
	}
	refused := func(path, want string) {
		t.Helper()
		_, err := Open(path)
		testenv.WantError(t, err, want)
	}
	shard(2, "t0")
	refused(paths[0], "repeats tensor")
	testenv.Must(t, os.Rename(paths[2], paths[1]))
	refused(paths[0], "calls itself shard 3")
	renamed := filepath.Join(dir, "renamed.gguf")
	testenv.Must(t, os.Rename(paths[1], renamed))
	refused(paths[0], "m-00002-of-00003.gguf, shard 2 of 3, is missing")
	refused(renamed, "one of 3 shards")
}

// FuzzParse checks that whatever is accepted can be written, and then reads the same.
func FuzzParse(f *testing.F) {
	f.Add(sample())
	f.Add(header(0, 1, alignmentKey, kindUint32, uint32(8)))
	f.Fuzz(func(t *testing.T, file []byte) {
		c, err := parse(file)
		if err != nil {
			return
		}
		first, err := newPlan(c.meta, c.tensors)
		testenv.Must(t, err)
		if first.size > 1<<20 {
			return
		}
		again, err := parse(append(slices.Clone(first.header), make([]byte, int(first.size)-len(first.header))...))
		testenv.Must(t, err)
		second, err := newPlan(again.meta, again.tensors)
		testenv.Must(t, err)
		if !bytes.Equal(first.header, second.header) {
			t.Error("the header changed on a second round")
		}
	})
}
