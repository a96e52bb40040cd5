package host

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/hub"
	"github.com/zenlm/zq/internal/mix"
	"github.com/zenlm/zq/internal/source"
	"github.com/zenlm/zq/internal/usage"
	"github.com/zenlm/zq/quantize"
)

// openSource opens a model, quantized first if that is asked for and it is in floats.
func (h *Host) openSource(e *entry) (*source.Model, error) {
	o := h.options
	if !h.isFirst(e) {
		o.Adapters = nil
	}
	src, err := source.Open(h.life, e.ref, source.Options{Settings: o.Settings})
	if err != nil || o.Quantization == "" || !block.IsFloat(src.MainType()) {
		return src, err
	}
	defer func() { _ = src.Close() }() // it was only read
	named, err := mix.Parse(o.Quantization)
	if err != nil {
		return nil, err
	}
	folder, err := hub.Folder(o.Hub)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(folder, "zq-isq", fmt.Sprintf("%s-%s-%s.gguf", src.Name, stampOf(src, o), named.Name))
	if kept, err := source.Open(h.life, path, source.Options{}); err == nil {
		return kept, nil
	}
	o.Progress.Notef("quantizing %s to %s, which is kept as %s", e.name, named.Name, path)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, fmt.Errorf("--isq cannot keep its result: %w: name another --cache-dir", err)
	}
	_, err = quantize.Run(h.life, quantize.Options{
		Settings: o.Settings, Model: e.ref, Output: path, Type: named.Name, Method: "rtn", NoCalibration: !named.NeedsImportance, NoEval: true,
	})
	if err != nil {
		return nil, err
	}
	return source.Open(h.life, path, source.Options{})
}

// stampOf changes with any file of the model, without reading them.
func stampOf(src *source.Model, o Options) string {
	digest := sha256.New()
	_, _ = fmt.Fprintln(digest, o.Adapters, o.TokenizerPre) // a hash cannot fail
	for _, path := range src.Paths {
		if info, err := os.Stat(path); err == nil {
			whole, _ := filepath.Abs(path)
			_, _ = fmt.Fprintln(digest, whole, info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%x", digest.Sum(nil)[:8])
}

// Rope replaces a model's scaling of positions. The zero value leaves it alone.
type Rope struct {
	Kind   string
	Factor float64
}

// ParseRope reads "", "none", "linear:FACTOR" or "yarn:FACTOR".
func ParseRope(text string) (r Rope, err error) {
	kind, factor, _ := strings.Cut(strings.ToLower(text), ":")
	r.Kind = kind
	r.Factor, err = strconv.ParseFloat(cmp.Or(factor, "1"), 32)
	if scales := kind == "linear" || kind == "yarn"; err != nil || !(r.Factor >= 1 && r.Factor <= 1024) || scales != (factor != "") || !scales && kind != "none" && kind != "" {
		return r, usage.Errorf("--rope-scaling is %q: give none, linear:FACTOR or yarn:FACTOR, with a factor from 1 to 1024", text)
	}
	return r, nil
}

func (r Rope) apply(meta *gguf.Metadata) error {
	prefix, _ := meta.String("general.architecture")
	if _, rotates := meta.Get(prefix + ".rope.freq_base"); r.Kind == "" {
		return nil
	} else if !rotates {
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
