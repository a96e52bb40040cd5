// Package convert writes a model as one GGUF file, in floats or Q8_0, without
// calibration. It streams, so its memory does not grow with the model.
package convert

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/mmproj"
	"github.com/zenlm/zq/internal/modelfile/rekey"
	"github.com/zenlm/zq/internal/modelfile/verify"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/job"
)

// Options says what to convert.
type Options struct {
	job.Settings
	// Model is a checkpoint folder, a hub id or a GGUF file.
	Model string
	// Output is the file to write; "" means NAME-TYPE.gguf in the current folder.
	// {ftype} in it stands for the type, and {FTYPE} for that in capitals. An older file is replaced
	// only once the new one is whole.
	Output string
	// Type is the type of the matrices, in any letter case: f32, f16, bf16, q8_0,
	// or auto (also ""), which keeps each one's stored type. Norms, biases and
	// position embeddings from a checkpoint are always F32.
	Type string
	// Base is for a Model that is a LoRA adapter, which becomes llama.cpp's adapter GGUF.
	// "" means the base model that the adapter names.
	Base string
	// ShardBytes, if not 0, is the most in one file. A larger model is written as
	// OUTPUT-00001-of-0000N.gguf and so on.
	ShardBytes int64
	// Verify reads the output back and compares it with the source, before it gets its name.
	Verify bool
	// Keys are changes to the file's metadata.
	Keys job.Keys
}

// Result describes the file written.
type Result struct {
	// Output is the first of the Shards.
	Output string `json:"output"`
	// Type is the type asked for, in capitals, or with auto the one that holds the most values.
	Type         string `json:"type"`
	Architecture string `json:"architecture"`
	Bytes        int64  `json:"bytes"`
	Tensors      int    `json:"tensors"`
	Parameters   int64  `json:"parameters"`
	Shards       int    `json:"shards"`
	// MMProj is the file with the model's vision tower, if a checkpoint has one.
	MMProj string `json:"mmproj,omitempty"`
	// Moved is the number of a quantized checkpoint's tensors whose integers were kept.
	Moved int `json:"moved"`
	// With Verify, Verdict is "pass" or "fail". A failure is not an error, but nothing is written.
	Verdict      string        `json:"verdict,omitempty"`
	Verification *Verification `json:"verification,omitempty"`
}

// Verification says how much was compared, and has a sentence for each difference.
type Verification struct {
	Tensors     int      `json:"tensors"`
	Texts       int      `json:"texts"`
	Chats       int      `json:"chats"`
	Differences []string `json:"differences"`
}

// Run converts a model. The bytes written depend only on the model, its name
// and the type. On an error or cancellation no file is left behind.
func Run(ctx context.Context, o Options) (Result, error) {
	target, err := parseType(o.Type)
	if err == nil && o.ShardBytes < 0 {
		err = usageerr.Errorf("--split-max-size cannot be negative")
	}
	if err != nil {
		return Result{}, err
	}
	// A bad file should not cost a download.
	changes, err := rekey.Edits{Keys: o.Keys}.Read()
	if err != nil {
		return Result{}, err
	}
	early := o.Output
	if withType(early, "") != early { // the type may be known only from the model
		early = ""
	}
	ctx, err = outputs.Declare(ctx, []string{o.Model, o.Base, o.Keys.File}, outputs.Main(early)...)
	if err != nil {
		return Result{}, err
	}
	model, err := source.OpenOrAdapter(ctx, o.Model, o.Base, source.Options{Settings: o.Settings})
	if err != nil {
		return Result{}, err
	}
	defer func() { _ = model.Close() }()
	ctx, err = outputs.Declare(ctx, model.Inputs())
	if err != nil {
		return Result{}, err
	}

	result := Result{Type: model.MainType().String(), Tensors: len(model.Tensors)}
	result.Architecture, _ = model.Meta.String("general.architecture")
	tensors := make([]write.Tensor, len(model.Tensors))
	for i, t := range model.Tensors {
		tensors[i] = write.Tensor{Source: t, Type: t.Type}
		result.Parameters += t.Elements()
	}
	if target != nil {
		if err := retype(model, tensors, *target, o.Progress); err != nil {
			return Result{}, fmt.Errorf("%s: %w", o.Model, err)
		}
		result.Type = target.Name
	}
	if err := changes.Apply(model, o.Progress); err != nil {
		return Result{}, err
	}
	result.Output = cmp.Or(withType(o.Output, result.Type), model.Name+"-"+result.Type+".gguf")
	result.Moved = noteScheme(model, tensors, o.Progress)
	task := write.Options{
		Path: result.Output, Meta: model.Meta, Tensors: tensors, Split: write.Split{MaxBytes: o.ShardBytes},
		Threads: o.Threads, Stage: "converting", Progress: o.Progress,
	}
	if o.Verify {
		task.Accept = func(path string) error { return result.verify(ctx, model, path, o.Settings) }
	}
	var tower write.Options
	if model.HasTower() && model.Format != "gguf" {
		tower, err = mmproj.Task(ctx, model, mmproj.Beside(result.Output), target, o.Settings)
		if err == nil {
			err = tower.Check(ctx)
		}
		if err != nil {
			return Result{}, err
		}
	}
	written, err := write.Write(ctx, task)
	if errors.Is(err, errDiffers) {
		return result, nil
	} else if err != nil {
		return Result{}, err
	}
	result.Output, result.Shards, result.Bytes = written.Paths[0], len(written.Paths), written.Bytes
	if tower.Path != "" {
		result.MMProj = tower.Path
		_, err = write.Write(ctx, tower)
	}
	return result, err
}

// withType fills in the placeholders that llama.cpp's converter takes in a file's name.
func withType(path, typ string) string {
	lower := strings.ToLower(typ)
	return strings.NewReplacer("{ftype}", lower, "{outtype}", lower, "{FTYPE}", typ, "{OUTTYPE}", typ).Replace(path)
}

var errDiffers = errors.New("the output differs from the source")

func (r *Result) verify(ctx context.Context, model *source.Model, path string, settings job.Settings) error {
	report, err := verify.Run(ctx, model, path, settings)
	r.Verdict = "pass"
	differences := append([]string{}, report.Differences...)
	r.Verification = &Verification{report.Tensors, report.Texts, report.Chats, differences}
	if err == nil && len(report.Differences) > 0 {
		r.Verdict, err = "fail", errDiffers
	}
	return err
}

// noteScheme says what becomes of a quantized checkpoint, and returns how many tensors keep their integers.
func noteScheme(model *source.Model, tensors []write.Tensor, progress job.Progress) (moved int) {
	if model.Scheme == "" {
		return 0
	}
	var types []string
	for _, t := range tensors {
		if t.Type == t.Source.Type && !quantblock.IsFloat(t.Type) && t.Type != gguf.I32 {
			moved++
			types = append(types, t.Type.String())
		}
	}
	if moved > 0 {
		progress.Notef("the integers of %d %s tensors move into %s without being rounded again; "+
			"only their scales are, to F16",
			moved, model.Scheme, strings.Join(slices.Compact(slices.Sorted(slices.Values(types))), " and "))
	} else {
		progress.Notef("the %s weights are dequantized: integers move only with --type auto, "+
			"in groups of a multiple of 32 columns without act-order", model.Scheme)
	}
	return moved
}

// parseType returns nil for auto.
func parseType(name string) (*mix.Mix, error) {
	switch strings.ToLower(strings.TrimSpace(name)) {
	case "", "auto":
		return nil, nil
	case "f32", "f16", "bf16", "q8_0":
		target, err := mix.Parse(strings.TrimSpace(name))
		return &target, err
	}
	return nil, usageerr.Errorf("convert cannot write --type %q: use auto, f32, f16, bf16 or q8_0, "+
		"or \"zq quantize\" for the smaller types", name)
}

// retype gives the target's type to the tensors that llama.cpp takes in any
// type, and updates the model's keys to say so.
func retype(model *source.Model, tensors []write.Tensor, target mix.Mix, progress job.Progress) error {
	if kind, _ := model.Meta.String("general.type"); kind == "adapter" {
		for i := range tensors {
			tensors[i].Type = mix.Fit(target.Base, tensors[i].Source.Columns())
		}
		return nil
	}
	choices, err := target.Plan(model.Meta, model.Infos(), mix.Options{Pure: true})
	if err != nil {
		return err
	}
	var fallbacks []*source.Tensor
	for i, choice := range choices {
		t := tensors[i].Source
		if choice.Type != t.Type && !quantblock.IsFloat(t.Type) && !quantblock.IsFloat(choice.Type) {
			return fmt.Errorf("tensor %q is already %v, and rounding it again loses quality: "+
				"start from the original, or use quantize --allow-requantize", t.Name, t.Type)
		}
		if choice.Quantized && choice.Type != choice.Wanted {
			fallbacks = append(fallbacks, t)
		}
		tensors[i].Type = choice.Type
	}
	if len(fallbacks) > 0 {
		progress.Notef("%d tensors, such as %q with rows of %d, are stored as F16: "+
			"%s needs rows that are a multiple of %d",
			len(fallbacks), fallbacks[0].Name, fallbacks[0].Columns(), target.Name, target.Base.BlockSize())
	}
	model.Meta.Set("general.file_type", target.FileType)
	if target.Base == gguf.Q8_0 {
		model.Meta.Set("general.quantization_version", uint32(2))
	}
	return nil
}
