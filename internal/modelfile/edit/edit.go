// Package edit writes a GGUF again with the same tensors: in other shards, or with
// other keys. It works for any architecture.
package edit

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/rekey"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/job"
)

// Options says what to write.
type Options struct {
	job.Settings
	Model string
	// Output is "" for the model's name without a shard's number, in the current folder.
	Output string
	// InPlace replaces the model, or its first shard, in place of writing Output.
	InPlace bool
	Split   write.Split
	Edits   rekey.Edits
}

var (
	shardSuffix = regexp.MustCompile(`(?i)(-\d{5}-of-\d{5})?(\.gguf)?$`)
	shardNumber = regexp.MustCompile(`(?i)-\d{5}(-of-\d{5}\.gguf)$`)
)

// Run writes the model.
func Run(ctx context.Context, o Options) (write.Written, error) {
	if o.Adapters != nil {
		return write.Written{}, usageerr.Errorf("this command leaves tensors as they are, " +
			"so it cannot merge --lora or --delta: use \"zq convert\"")
	}
	changes, err := o.Edits.Read()
	if err != nil {
		return write.Written{}, err
	}
	if o.InPlace {
		release, err := awaitTurn(ctx, o)
		if err != nil {
			return write.Written{}, err
		}
		defer release()
	}
	m, err := source.Open(ctx, o.Model, source.Options{Settings: o.Settings, HeadersOnly: true, AsStored: true})
	if err != nil {
		return write.Written{}, err
	}
	defer func() { _ = m.Close() }() // it was only read
	if m.Version == 0 {
		return write.Written{}, fmt.Errorf("%s is a checkpoint, not a GGUF: make one with \"zq convert\"", o.Model)
	}
	if err := changes.Apply(m, o.Progress); err != nil {
		return write.Written{}, err
	}
	stem := shardSuffix.ReplaceAllString(filepath.Base(m.Paths[0]), "")
	task := write.Options{
		Path: cmp.Or(o.Output, stem+".gguf"), Meta: m.Meta, Split: o.Split,
		Threads: o.Threads, Stage: "writing", Progress: o.Progress,
	}
	for _, t := range m.Tensors {
		task.Tensors = append(task.Tensors, write.Tensor{Source: t, Type: t.Type})
	}
	inputs := append(m.Inputs(), o.Edits.Template, o.Edits.File)
	if o.InPlace {
		if err := inPlace(&task, m); err != nil {
			return write.Written{}, err
		}
		inputs = inputs[1:]
	}
	ctx, err = outputs.Declare(ctx, inputs)
	if err != nil {
		return write.Written{}, err
	}
	return write.Write(ctx, task)
}

// awaitTurn comes before the model is read, so that an edit in place starts from the result of any other.
func awaitTurn(ctx context.Context, o Options) (release func(), err error) {
	path, err := filepath.EvalSymlinks(shardNumber.ReplaceAllString(o.Model, "-00001$1"))
	if err != nil {
		path, err = filepath.EvalSymlinks(o.Model)
	}
	if err != nil || inDownloadCache(path) {
		return nil, fmt.Errorf("--in-place needs the path of a file of your own, " +
			"and not one in a cache of downloads: give -o")
	}
	return outputs.Await(ctx, path, o.Progress)
}

func inDownloadCache(path string) bool {
	folders := strings.Split(filepath.ToSlash(filepath.Dir(path)), "/")
	return slices.Contains(folders[max(0, len(folders)-2):], "blobs")
}

// inPlace aims the task at the file that has the model's keys.
func inPlace(task *write.Options, m *source.Model) error {
	// Some systems replace no file that is mapped.
	task.Path, task.Accept = m.Paths[0], func(string) error { return m.Close() }
	if len(m.Paths) == 1 {
		return nil
	}
	held, err := write.TensorsIn(m.Paths[0])
	if err != nil {
		return err
	}
	task.Meta = write.ShardKeys(m.Meta, 0, len(m.Paths), len(m.Tensors))
	task.Tensors = task.Tensors[:min(held, len(m.Tensors))]
	return nil
}
