package quantize

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
)

// Plan says what a run writes.
type Plan struct {
	Model  string `json:"model"`
	Type   string `json:"type"`
	Method string `json:"method"`
	Mix    string `json:"mix"`
	// Folded says that channel scales are folded in. Method "awq" is reported as "rtn" with it.
	Folded bool `json:"folded"`
	// Rotation is nil unless the file is rotated.
	Rotation *Rotation `json:"rotation,omitempty"`
	// Effort is that of best. Text is nil under rtn.
	Effort string `json:"effort,omitempty"`
	Text   *Text  `json:"text,omitempty"`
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

// plan chooses the method, the source of importance, and the types as far as the
// headers tell them. given may be nil.
func (r *run) plan(given *imatrixfile.Matrix) error {
	o := r.options
	r.Plan = Plan{Model: o.Model, Type: r.mix.Name, Method: methodRTN, Mix: stock, Exact: true, Notes: []string{}}
	r.forgetMaking()
	if err := r.changes.Apply(r.source, o.Progress); err != nil {
		return err
	}
	if err := r.takeWanEntries(given); err != nil {
		return err
	}
	if err := r.overrideEnds(); err != nil {
		return err
	}
	if err := r.planSplit(); err != nil {
		return err
	}
	if o.Rotate {
		if err := r.rotate(given); err != nil {
			return fmt.Errorf("--rotate cannot be applied: %w: leave it out", err)
		}
	}
	if err := r.noteRotation(); err != nil {
		return err
	}
	choices, err := r.choose(true)
	if err != nil {
		return err
	}
	if arch.IsTower(r.source.Meta) && !quantblock.IsFloat(r.mix.Base) {
		err = r.chooseTowerMethod()
	} else if slices.ContainsFunc(choices, isCalibrated) {
		err = r.chooseMethod(given)
	} else if o.wantsMeasuring() {
		err = usageerr.Errorf("%s is never calibrated or reallocated: name a smaller --type", r.mix.Name)
	} else if given != nil || o.Calibration != "" {
		r.notef("no tensor of this %s file has a type that uses calibration, so it is skipped", r.mix.Name)
	}
	if err == nil && r.Importance == "" {
		given = nil
		choices, err = r.choose(false)
	}
	if err != nil {
		return err
	}
	if o.PlanFile != "" {
		r.Mix = replayed
	}
	if err := r.adopt(choices); err != nil {
		return err
	}
	r.noteMXFP4(choices)

	switch {
	case arch.IsTower(r.source.Meta):
	case r.Method != methodRTN:
		err = r.planText(given)
	case (given == nil || r.storedTokens) && r.Importance != "":
		r.chunks, err = r.calibrationChunks(given)
	}
	if err != nil {
		return err
	}
	if r.effortGiven && r.Effort == "" {
		r.notef("--effort changes nothing, since the method is %s", r.Method)
	}

	r.describeFile()
	if given != nil && o.Rotate { // only its tokens are used
		r.recordImportance(given)
	} else if given != nil {
		if err := r.useImportance(given); err != nil {
			return err
		}
	} else if r.Importance != "" { // the counts come later, and take the same room
		r.recordImportance(&imatrixfile.Matrix{Datasets: []string{r.Importance}})
	}
	r.MaxBytes, err = gguf.Size(r.keys(), write.Infos(r.tensors))
	if err != nil {
		return err
	}
	if r.Mix == measured {
		return r.planBudget(choices)
	}
	r.noteFallbacks(choices)
	return nil
}

func isCalibrated(c mix.Choice) bool { return c.Quantized && quantblock.Calibrated(c.Type) }

func (r *run) planSplit() (err error) {
	r.split = write.Split{MaxBytes: r.options.ShardBytes}
	if !r.options.KeepSplit {
		return nil
	}
	if r.source.Version == 0 {
		return usageerr.Errorf("--keep-split needs a GGUF, and this is a checkpoint: give --split-max-size")
	}
	r.split, err = write.SplitOf(r.source.Paths[0])
	return err
}

func (r *run) choose(withImportance bool) ([]mix.Choice, error) {
	options := mix.Options{Pure: r.options.Pure, Importance: withImportance, Overrides: r.overrides}
	choices, err := r.mix.Plan(r.source.Meta, r.source.Infos(), options)
	if err == nil && arch.IsTower(r.source.Meta) {
		r.spareProjector(choices)
	}
	if err == nil && r.options.PlanFile != "" {
		err = r.replayPlan(choices)
	}
	for i := range choices {
		if r.keepsMXFP4(r.source.Tensors[i], choices[i]) {
			choices[i] = mix.Choice{Type: gguf.MXFP4, Wanted: gguf.MXFP4}
		}
	}
	return choices, err
}

// keepsMXFP4 reports whether a tensor is copied. Some models are released with their experts in MXFP4,
// so there is no original to start from, and any other type would lose more or only be larger.
func (r *run) keepsMXFP4(t *source.Tensor, choice mix.Choice) bool {
	asked := r.options.AllowRequantize || choice.Fixed || r.overridden(t.Name) || quantblock.IsFloat(r.mix.Base)
	return t.Type == gguf.MXFP4 && (choice.Type == gguf.MXFP4 || !asked)
}

func (r *run) noteMXFP4(choices []mix.Choice) {
	var count int
	for _, choice := range choices {
		if choice.Type == gguf.MXFP4 && !choice.Quantized {
			count++
		}
	}
	if count > 0 && r.mix.Base != gguf.MXFP4 {
		r.notef("the MXFP4 of %s is copied: --allow-requantize would round it again", countTensors(count))
	}
}

func (r *run) overridden(name string) bool {
	return slices.ContainsFunc(r.overrides, func(o mix.Override) bool { return o.Pattern.MatchString(name) })
}

func (r *run) notef(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}

// adopt checks the choices against the source, and lists them.
func (r *run) adopt(choices []mix.Choice) error {
	r.Tensors, r.TensorBytes, r.Parameters = nil, 0, 0
	if r.tensors == nil {
		r.tensors = make([]write.Tensor, len(choices))
	}
	for i, choice := range choices {
		t := r.source.Tensors[i]
		if choice.Type != t.Type {
			if err := cmp.Or(quantblock.Supported(t.Type), quantblock.Encodable(choice.Type)); err != nil {
				return fmt.Errorf("tensor %q: %w", t.Name, err)
			}
		}
		allowed := r.options.AllowRequantize || choice.Fixed && t.Type == gguf.MXFP4
		if choice.Quantized && !quantblock.IsFloat(t.Type) && !allowed {
			return fmt.Errorf("tensor %q is already %s, and rounding twice loses more than once: "+
				"start from the original, keep it as it is with \"zq convert\", "+
				"or pass --allow-requantize", t.Name, t.Type)
		}
		r.tensors[i].Source, r.tensors[i].Type = cmp.Or(r.tensors[i].Source, t), choice.Type
		row := Tensor{
			Name: t.Name, Shape: t.Shape, SourceType: t.Type.String(),
			Type: choice.Type.String(), Bytes: bytesAs(t, choice.Type),
		}
		if choice.Quantized && choice.Type != choice.Wanted {
			row.FallbackFrom = choice.Wanted.String()
		}
		r.Tensors = append(r.Tensors, row)
		r.TensorBytes += row.Bytes
		r.Parameters += t.Elements()
	}
	if r.Parameters == 0 {
		return errors.New("it has no weights to quantize: give a model, not a vocabulary")
	}
	r.BitsPerWeight = 8 * float64(r.TensorBytes) / float64(r.Parameters)
	return nil
}

func bytesAs(t *source.Tensor, typ gguf.Type) int64 {
	return gguf.TensorInfo{Type: typ, Shape: t.Shape}.Bytes()
}

// fallback is a type replaced by another for rows of one length.
type fallback struct {
	wanted, used gguf.Type
	columns      int
}

func (r *run) noteFallbacks(choices []mix.Choice) {
	var fallbacks []fallback
	counts := map[fallback]int{}
	for i, choice := range choices {
		if choice.Quantized && choice.Type != choice.Wanted {
			f := fallback{choice.Wanted, choice.Type, r.source.Tensors[i].Columns()}
			counts[f]++
			if counts[f] == 1 {
				fallbacks = append(fallbacks, f)
			}
		}
	}
	for _, f := range fallbacks {
		r.notef("%s falls back to %s (%.4g bits a weight, not %.4g) in %s: rows of %d are no multiple of %d",
			f.wanted, f.used, quantblock.BitsPerWeight(f.used), quantblock.BitsPerWeight(f.wanted),
			countTensors(counts[f]), f.columns, f.wanted.BlockSize())
	}
}

func countTensors(count int) string {
	if count == 1 {
		return "1 tensor"
	}
	return fmt.Sprintf("%d tensors", count)
}
