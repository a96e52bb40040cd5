package quantize

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/quant/mix"
)

const planVersion = 1

// planFile is a stored format: see testdata/plan-version1.json.
type planFile struct {
	Version int `json:"zq_plan_version"`
	// Type is the named mix, which is only the file's label when the plan is replayed.
	Type    string       `json:"type"`
	Tensors []planTensor `json:"tensors"`
}

type planTensor struct {
	Name  string `json:"name"`
	Shape []int  `json:"shape"`
	Type  string `json:"type"`
}

func (r *run) savePlan() error {
	if r.options.SavePlan == "" {
		return nil
	}
	return r.Save(r.options.SavePlan)
}

// Save writes each tensor's type, for Options.PlanFile.
func (p Plan) Save(path string) error {
	if !p.Exact {
		return errors.New("a measured plan is known only after measuring: leave out --dry-run, or --save-plan")
	}
	plan := planFile{Version: planVersion, Type: p.Type}
	for _, t := range p.Tensors {
		plan.Tensors = append(plan.Tensors, planTensor{t.Name, t.Shape, t.Type})
	}
	text, err := json.MarshalIndent(plan, "", " ")
	if err != nil {
		return err
	}
	return atomicfile.Write(path, append(text, '\n'))
}

func readPlan(path string) (*planFile, error) {
	var plan planFile
	switch err := pyjson.ReadFile(path, &plan); {
	case err != nil:
		return nil, err
	case plan.Version < 1:
		return nil, fmt.Errorf("%s is not a plan: make one with --save-plan", path)
	case plan.Version > planVersion:
		return nil, fmt.Errorf("%s is a plan of version %d, from a later zq: upgrade", path, plan.Version)
	}
	return &plan, nil
}

// replayPlan gives each tensor that no override names its type in the plan.
func (r *run) replayPlan(choices []mix.Choice) error {
	entries := map[string]planTensor{}
	misfit := func(format string, args ...any) error {
		return fmt.Errorf("the plan %s does not fit: %w: correct it, or make one for this model with --save-plan",
			r.options.PlanFile, fmt.Errorf(format, args...))
	}
	for _, entry := range r.saved.Tensors {
		if _, twice := entries[entry.Name]; twice || r.source.Tensor(entry.Name) == nil {
			return misfit("it has tensor %q twice, or the model lacks it", entry.Name)
		}
		entries[entry.Name] = entry
	}
	for i, t := range r.source.Tensors {
		entry, ok := entries[t.Name]
		if !ok || !slices.Equal(entry.Shape, t.Shape) {
			return misfit("it has no tensor %q of shape %v", t.Name, t.Shape)
		}
		if !choices[i].Quantized || r.overridden(t.Name) {
			continue
		}
		typ, err := gguf.ParseType(entry.Type)
		if err != nil {
			return misfit("tensor %q: %w", t.Name, err)
		}
		choices[i].Type, choices[i].Wanted = mix.Fit(typ, t.Columns()), typ
	}
	return nil
}
