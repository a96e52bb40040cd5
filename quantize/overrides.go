package quantize

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/quant/mix"
)

const maxTypeFileBytes = 1 << 20

// largeMixes are the names under which people publish a mix whose embedding and output matrix are Q8_0.
var largeMixes = map[string]string{
	"Q2_K_L": "Q2_K", "Q3_K_XL": "Q3_K_L", "Q4_K_L": "Q4_K_M", "Q5_K_L": "Q5_K_M", "Q6_K_L": "Q6_K",
}

// ParseType returns the usual spelling of an Options.Type.
func ParseType(name string) (string, error) {
	m, err := parseMix(name)
	return m.Name, err
}

func parseMix(name string) (mix.Mix, error) {
	upper := strings.ToUpper(strings.TrimSpace(name))
	m, err := mix.Parse(cmp.Or(largeMixes[upper], name))
	if err != nil {
		return m, usageerr.Errorf("%w; or Q2_K_L, Q3_K_XL, Q4_K_L, Q5_K_L or Q6_K_L", err)
	}
	if largeMixes[upper] != "" {
		m.Name = upper
	}
	return m, nil
}

// readOverrides returns TensorTypes, and after them those of TensorTypeFile.
func (o Options) readOverrides() (overrides []mix.Override, err error) {
	for _, text := range o.TensorTypes {
		override, err := mix.ParseOverride(text)
		if err != nil {
			return nil, usageerr.Mark(err)
		}
		overrides = append(overrides, override)
	}
	if o.TensorTypeFile == "" {
		return overrides, nil
	}
	text, err := pyjson.ReadText(o.TensorTypeFile, maxTypeFileBytes)
	if err != nil {
		return nil, fmt.Errorf("--tensor-type-file: %w", err)
	}
	for number, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		for _, word := range strings.Fields(line) {
			override, err := mix.ParseOverride(word)
			if err != nil {
				return nil, fmt.Errorf("%s, line %d: %w", o.TensorTypeFile, number+1, err)
			}
			overrides = append(overrides, override)
		}
	}
	if len(overrides) == len(o.TensorTypes) {
		return nil, fmt.Errorf("--tensor-type-file %s is empty: list entries such as ffn_down=Q6_K", o.TensorTypeFile)
	}
	return overrides, nil
}

// overrideEnds gives the embedding and the output matrix their types. As in llama-quantize the two flags
// beat any pattern, and a tied embedding takes the output's type unless it has its own.
func (r *run) overrideEnds() error {
	o, tied := r.options, r.source.Tensor(arch.Output) == nil
	head := arch.Output
	if tied {
		head = arch.Embedding
	}
	var first []mix.Override
	for _, end := range []struct{ flag, typ, tensor string }{
		{"--token-embedding-type", o.EmbeddingType, arch.Embedding}, {"--output-tensor-type", o.OutputType, head},
	} {
		if end.typ == "" {
			continue
		}
		override, err := overrideOf(end.tensor, end.typ)
		if err != nil || r.source.Tensor(end.tensor) == nil {
			return usageerr.Errorf("%s %s: the model must have %s, and the type must be one tensor's, such as Q8_0",
				end.flag, end.typ, end.tensor)
		}
		first = append(first, override)
	}
	if tied && len(first) == 2 && first[0].Type != first[1].Type {
		r.notef("the embedding is the output matrix too, so it is %s and --output-tensor-type is not used",
			first[0].Type)
	}
	r.overrides = slices.Concat(first, r.overrides)
	if o.EmbeddingType != "" {
		r.overrideLast(arch.PerLayerEmbedding, o.EmbeddingType)
	}
	if largeMixes[r.mix.Name] != "" && o.PlanFile == "" {
		r.overrideLast(arch.Embedding, "Q8_0")
		r.overrideLast(arch.Output, "Q8_0")
	}
	return nil
}

// overrideLast gives a tensor, if the model has it, a type that any pattern beats.
func (r *run) overrideLast(tensor, typ string) {
	if override, err := overrideOf(tensor, typ); err == nil && r.source.Tensor(tensor) != nil {
		r.overrides = append(r.overrides, override)
	}
}

func overrideOf(tensor, typ string) (mix.Override, error) {
	return mix.ParseOverride("^" + regexp.QuoteMeta(tensor) + "$=" + typ)
}
