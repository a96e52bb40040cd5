package host

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/usageerr"
)

// Rope replaces a model's RoPE scaling. The zero value leaves it alone.
type Rope struct {
	Kind   string
	Factor float64
}

// ParseRope reads "", "none", "linear:FACTOR" or "yarn:FACTOR".
func ParseRope(text string) (r Rope, err error) {
	kind, factor, _ := strings.Cut(strings.ToLower(text), ":")
	r.Kind = kind
	r.Factor, err = strconv.ParseFloat(cmp.Or(factor, "1"), 32)
	scales := kind == "linear" || kind == "yarn"
	known := scales || kind == "none" || kind == ""
	if err != nil || !known || scales != (factor != "") || !(r.Factor >= 1 && r.Factor <= 1024) {
		return r, usageerr.Errorf("--rope-scaling is %q: give none, linear:FACTOR or yarn:FACTOR, "+
			"with a factor from 1 to 1024", text)
	}
	return r, nil
}

func (r Rope) apply(meta *gguf.Metadata) error {
	if r.Kind == "" {
		return nil
	}
	prefix, _ := meta.String("general.architecture")
	if _, rotates := meta.Get(prefix + ".rope.freq_base"); !rotates {
		return fmt.Errorf("--rope-scaling does not apply to a %s model, which has no RoPE: leave it out", prefix)
	}
	trained, ok := meta.Int(prefix + ".rope.scaling.original_context_length")
	if !ok {
		trained, _ = meta.Int(prefix + ".context_length")
	}
	meta.Set(prefix+".rope.scaling.type", r.Kind)
	meta.Set(prefix+".rope.scaling.factor", float32(r.Factor))
	meta.Set(prefix+".rope.scaling.original_context_length", uint32(trained))
	meta.Set(prefix+".context_length", uint32(min(float64(trained)*r.Factor, 1<<24)))
	return nil
}
