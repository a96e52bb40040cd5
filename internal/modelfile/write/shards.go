package write

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"sort"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/outputs"
)

// Split says when to start another shard. The zero value writes one file.
type Split struct {
	// MaxBytes, headers counted, and MaxTensors limit a shard, if they are not 0.
	MaxBytes   int64
	MaxTensors int
	// Numbered gives a shard's name and keys even to a model that fits in one.
	Numbered bool
	// Starts, if not nil, has the first tensor of each shard after the first, in place of the limits.
	Starts map[string]bool
}

type shard struct {
	meta    *gguf.Metadata
	tensors []Tensor
}

// ShardKeys returns the keys of one of a model's shards. The first has the model's too.
func ShardKeys(model *gguf.Metadata, index, count, tensors int) *gguf.Metadata {
	meta := &gguf.Metadata{}
	if index == 0 {
		meta = model.Clone()
	} else if alignment, ok := model.Get("general.alignment"); ok {
		meta.Set("general.alignment", alignment)
	}
	meta.Set("split.no", uint16(index))
	meta.Set("split.count", uint16(count))
	meta.Set("split.tensors.count", int32(tensors))
	return meta
}

// Check returns the error, if any, that Write would find before it wrote a byte.
func (o Options) Check(ctx context.Context) error {
	_, _, err := o.plan(ctx)
	return err
}

// plan cuts the model into shards, and names and checks their files.
func (o Options) plan(ctx context.Context) ([]shard, Written, error) {
	shards, written, err := o.layOut()
	if err == nil {
		_, err = outputs.Declare(ctx, nil, outputs.Main(written.Paths...)...)
	}
	return shards, written, err
}

func (o Options) layOut() (shards []shard, w Written, err error) {
	size, err := gguf.Size(o.Meta, Infos(o.Tensors))
	if err != nil {
		return nil, w, fmt.Errorf("cannot write %s: %w", o.Path, err)
	}
	if !o.Split.Numbered && len(o.Split.Starts) == 0 && o.Split.admits(size, len(o.Tensors)) {
		return []shard{{o.Meta, o.Tensors}}, Written{[]string{o.Path}, size}, nil
	}
	shards, err = o.cut()
	if err != nil {
		return nil, w, err
	}
	stem := o.Path
	if extension := filepath.Ext(stem); strings.EqualFold(extension, ".gguf") {
		stem = strings.TrimSuffix(stem, extension)
	}
	for i := range shards {
		shards[i].meta = ShardKeys(o.Meta, i, len(shards), len(o.Tensors))
		size, _ := gguf.Size(shards[i].meta, Infos(shards[i].tensors)) // the whole had one
		w.Paths = append(w.Paths, fmt.Sprintf("%s-%05d-of-%05d.gguf", stem, i+1, len(shards)))
		w.Bytes += size
	}
	return shards, w, nil
}

func (s Split) admits(bytes int64, tensors int) bool {
	return (s.MaxBytes == 0 || bytes <= s.MaxBytes) && (s.MaxTensors == 0 || tensors <= s.MaxTensors)
}

// cut fills each shard in turn. The first may have room only for the keys.
func (o Options) cut() (shards []shard, err error) {
	if len(o.Split.Starts) > 0 {
		return o.cutAtStarts(), nil
	}
	all := Infos(o.Tensors)
	for left := o.Tensors; len(left) > 0 || shards == nil; {
		meta, infos := ShardKeys(o.Meta, len(shards), 0, 0), all[len(all)-len(left):]
		size := func(count int) int64 {
			bytes, _ := gguf.Size(meta, infos[:count]) // the whole had one
			return bytes
		}
		tooMany := func(count int) bool { return !o.Split.admits(size(count), count) }
		// Doubling first keeps the search in proportion to the shard, and not to all that is left.
		bound := 1
		for bound < len(left) && !tooMany(bound) {
			bound *= 2
		}
		count := sort.Search(min(bound, len(left))+1, tooMany) - 1
		switch {
		case count < 0:
			return nil, fmt.Errorf("the model's keys take %d bytes, and a shard may have %d: raise --split-max-size",
				size(0), o.Split.MaxBytes)
		case count == 0 && shards != nil:
			return nil, fmt.Errorf("a shard with only tensor %q takes %d bytes, and may have %d: "+
				"raise --split-max-size", left[0].Source.Name, size(1), o.Split.MaxBytes)
		case len(shards) == math.MaxUint16:
			return nil, fmt.Errorf("the model would need more than %d shards: make them larger", math.MaxUint16)
		}
		shards, left = append(shards, shard{tensors: left[:count]}), left[count:]
	}
	return shards, nil
}

func (o Options) cutAtStarts() []shard {
	shards := []shard{{}}
	for _, t := range o.Tensors {
		if o.Split.Starts[t.Source.Name] {
			shards = append(shards, shard{})
		}
		last := &shards[len(shards)-1]
		last.tensors = append(last.tensors, t)
	}
	return shards
}

// SplitOf returns the Split that a GGUF has, given any of its shards.
func SplitOf(path string) (Split, error) {
	file, err := gguf.Open(path)
	if err != nil {
		return Split{}, err
	}
	defer func() { _ = file.Close() }() // it was only read
	split, tensors := Split{Starts: map[string]bool{}}, file.Tensors()
	for _, shard := range file.Paths() {
		held, err := TensorsIn(shard)
		if err != nil {
			return Split{}, err
		}
		tensors = tensors[min(held, len(tensors)):]
		if len(tensors) > 0 {
			split.Starts[tensors[0].Name] = true
		}
	}
	return split, nil
}

// TensorsIn returns how many tensors one shard holds.
func TensorsIn(path string) (int, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }() // it was only read
	var held uint64                     // after the magic and the version
	err = binary.Read(io.NewSectionReader(file, 8, 8), binary.LittleEndian, &held)
	return int(min(held, math.MaxInt32)), err
}
