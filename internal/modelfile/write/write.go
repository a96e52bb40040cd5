package write

import (
	"cmp"
	"context"
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/job"
)

// Options describes the model to write.
type Options struct {
	Path    string
	Meta    *gguf.Metadata
	Tensors []Tensor
	Split   Split
	// Accept, if not nil, gets the path of the finished file, or first shard, before that
	// has its name. An error discards it.
	Accept func(path string) error
	// Threads is the number of workers; 0 means all processors. The bytes do not depend on it.
	Threads int
	// Stage names the work in progress events, which count the tensor bytes written.
	Stage    string
	Progress job.Progress
}

// Written is the files of a model, and their size in all.
type Written struct {
	Paths []string `json:"files"`
	Bytes int64    `json:"bytes"`
}

// Infos describes tensors as Write stores them.
func Infos(tensors []Tensor) []gguf.TensorInfo {
	infos := make([]gguf.TensorInfo, len(tensors))
	for i, t := range tensors {
		infos[i] = gguf.TensorInfo{Name: t.Source.Name, Type: t.Type, Shape: t.Source.Shape}
	}
	return infos
}

// Write writes the model. On any error, cancellation included, nothing is left behind
// and older files survive. No file that ctx declares to package outputs is written over.
func Write(ctx context.Context, o Options) (Written, error) {
	shards, written, err := o.plan(ctx)
	if err != nil {
		return Written{}, err
	}
	var done, total int64
	for i, info := range Infos(o.Tensors) {
		if t := o.Tensors[i]; t.Type != t.Source.Type {
			if err := cmp.Or(quantblock.Supported(t.Source.Type), quantblock.Supported(t.Type)); err != nil {
				return Written{}, fmt.Errorf("tensor %q: %w", t.Source.Name, err)
			}
		}
		total += info.Bytes()
	}
	count := func(bytes int) {
		done += int64(bytes)
		o.Progress.Bytes(o.Stage, done, total)
	}
	if len(shards) == 1 && o.Accept == nil {
		return written, o.write(ctx, written.Paths[0], shards[0], count)
	}

	stage, err := atomicfile.NewStage(written.Paths[0], written.Bytes)
	if err != nil {
		return Written{}, err
	}
	defer stage.Close()
	for i, s := range shards {
		if err := o.write(ctx, stage.Path(written.Paths[i]), s, count); err != nil {
			return Written{}, err
		}
	}
	if o.Accept != nil {
		if err := o.Accept(stage.Path(written.Paths[0])); err != nil {
			return Written{}, err
		}
	}
	return written, stage.Commit(written.Paths)
}

func (o Options) write(ctx context.Context, path string, s shard, count func(bytes int)) error {
	file, err := gguf.Create(path, s.meta, Infos(s.tensors))
	if err != nil {
		return err
	}
	defer file.Abort()
	count(0)
	err = stream(ctx, s.tensors, o.Threads, o.Progress, func(data []byte) error {
		count(len(data))
		_, err := file.Write(data)
		return err
	})
	if err != nil {
		return err
	}
	return file.Commit()
}
