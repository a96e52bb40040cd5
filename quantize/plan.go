package quantize

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/importance"
	"github.com/zenlm/zq/internal/mix"
	"github.com/zenlm/zq/internal/transcode"
)

// Plan says what a run writes.
type Plan struct {
	Model  string `json:"model"`
	Type   string `json:"type"`
	Method string `json:"method"`
	Mix    string `json:"mix"`
	// Importance names the importance matrix file or the calibration text; "" for none.
	Importance string `json:"importance"`
	// MaxBytes bounds the file's size. If Exact, the plan is final and this is the size.
	MaxBytes    int64 `json:"max_bytes"`
	Exact       bool  `json:"exact"`
	TensorBytes int64 `json:"tensor_bytes"`
	Parameters  int64 `json:"parameters"`
	// BitsPerWeight is 8 × TensorBytes / Parameters: scales, fallbacks and norms all count.
	BitsPerWeight float64  `json:"bits_per_weight"`
	Tensors       []Tensor `json:"tensors"`
	// Notes are sentences on fallbacks and on gaps in the importance matrix.
	Notes []string `json:"notes"`
}

// Tensor is one tensor's part in a Plan.
type Tensor struct {
	Name string `json:"name"`
	// Shape starts with the length of a row.
	Shape      []int  `json:"shape"`
	SourceType string `json:"source_type"`
	Type       string `json:"type"`
	// FallbackFrom is the type that was wanted, if the rows are not whole blocks of it.
	FallbackFrom string `json:"fallback_from,omitempty"`
	Bytes        int64  `json:"bytes"`
}

// plan chooses the types and the source of importance. given may be nil.
func (r *run) plan(given *importance.Matrix) error {
	o := r.options
	r.Plan = Plan{Model: o.Model, Type: r.mix.Name, Method: "rtn", Mix: "stock", Exact: true, Notes: []string{}}
	choose := func(withImportance bool) ([]mix.Choice, error) {
		return r.mix.Plan(r.source.Meta, r.source.Infos(), mix.Options{Pure: o.Pure, Importance: withImportance, Overrides: r.overrides})
	}
	choices, err := choose(true)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(choices, func(c mix.Choice) bool { return c.Quantized && usesImportance(c.Type) }) {
		if given != nil || o.Calibration != "" {
			r.notef("no tensor of this %s file has a type that uses calibration, so it is skipped", r.mix.Name)
		}
		given = nil
	} else if err := r.chooseImportance(given); err != nil {
		return err
	}
	if r.Importance == "" {
		if choices, err = choose(false); err != nil {
			return err
		}
	}
	if err := r.adopt(choices); err != nil {
		return err
	}

	meta := r.source.Meta
	meta.Set("general.quantization_version", uint32(2))
	meta.Set("general.file_type", r.mix.FileType)
	for _, key := range meta.Keys() { // they describe how the source was made
		if strings.HasPrefix(key, "quantize.imatrix.") {
			meta.Delete(key)
		}
	}
	if given != nil {
		if err := r.useImportance(given); err != nil {
			return err
		}
	} else if r.Importance != "" { // the counts come later, and take the same room
		r.recordImportance(&importance.Matrix{Datasets: []string{r.Importance}})
	}
	r.MaxBytes, err = gguf.Size(meta, transcode.Infos(r.tensors))
	return err
}

func usesImportance(t gguf.Type) bool { return !block.IsFloat(t) && t != gguf.Q8_0 }

func (r *run) notef(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}

// fallback is a type replaced by another for rows of one length.
type fallback struct {
	wanted, used gguf.Type
	columns      int
}

// adopt checks the choices against the source, and lists them.
func (r *run) adopt(choices []mix.Choice) error {
	var fallbacks []fallback
	counts := map[fallback]int{}
	for i, choice := range choices {
		t := r.source.Tensors[i]
		if choice.Type != t.Type {
			if err := cmp.Or(block.Supported(t.Type), block.Supported(choice.Type)); err != nil {
				return fmt.Errorf("tensor %q: %w", t.Name, err)
			}
		}
		if choice.Quantized && !block.IsFloat(t.Type) && !r.options.AllowRequantize {
			return fmt.Errorf("tensor %q is already %s, and rounding twice loses more than once: start from the original, or pass --allow-requantize", t.Name, t.Type)
		}
		r.tensors = append(r.tensors, transcode.Tensor{Source: t, Type: choice.Type})
		row := Tensor{
			Name: t.Name, Shape: t.Shape, SourceType: t.Type.String(), Type: choice.Type.String(),
			Bytes: gguf.TensorInfo{Type: choice.Type, Shape: t.Shape}.Bytes(),
		}
		if choice.Quantized && choice.Type != choice.Wanted {
			row.FallbackFrom = choice.Wanted.String()
			f := fallback{choice.Wanted, choice.Type, t.Columns()}
			if counts[f]++; counts[f] == 1 {
				fallbacks = append(fallbacks, f)
			}
		}
		r.Tensors = append(r.Tensors, row)
		r.TensorBytes += row.Bytes
		r.Parameters += t.Elements()
	}
	if r.Parameters == 0 {
		return fmt.Errorf("it has no weights to quantize: give a model, not a vocabulary")
	}
	r.BitsPerWeight = 8 * float64(r.TensorBytes) / float64(r.Parameters)
	for _, f := range fallbacks {
		r.notef("%s falls back to %s (%.4g bits a weight, not %.4g) in %s: rows of %d are no multiple of %d",
			f.wanted, f.used, bitsPerWeight(f.used), bitsPerWeight(f.wanted), countTensors(counts[f]), f.columns, f.wanted.BlockSize())
	}
	return nil
}

func bitsPerWeight(t gguf.Type) float64 { return 8 * float64(t.BlockBytes()) / float64(t.BlockSize()) }

func countTensors(count int) string {
	if count == 1 {
		return "1 tensor"
	}
	return fmt.Sprintf("%d tensors", count)
}
