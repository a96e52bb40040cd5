package quantize

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
)

// stable-diffusion.cpp's importance matrix has all the models of a pipeline, each under a prefix.
const (
	lowNoisePrefix  = "model.diffusion_model."
	highNoisePrefix = "model.high_noise_diffusion_model."
)

// takeWanEntries leaves in such a matrix, which may be nil, only the entries of the Wan transformer at hand.
func (r *run) takeWanEntries(m *imatrixfile.Matrix) error {
	if architecture, _ := r.source.Meta.String("general.architecture"); m == nil || architecture != arch.Wan {
		return nil
	}
	has := func(prefix string) bool {
		return slices.ContainsFunc(m.Entries, func(e imatrixfile.Entry) bool {
			return strings.HasPrefix(e.Name, prefix)
		})
	}
	prefix := lowNoisePrefix
	if has(highNoisePrefix) {
		name, _ := r.source.Meta.String("general.name")
		switch name = strings.ToLower(name); {
		case strings.Contains(name, "high") || strings.HasSuffix(name, "transformer"):
			prefix = highNoisePrefix
		case !strings.Contains(name, "low") && !strings.HasSuffix(name, "transformer_2"):
			return fmt.Errorf("%s has entries for the high-noise and the low-noise model, and the name %q "+
				"does not say which this is: put high or low in it, with --set general.name=NAME", m.Path, name)
		}
	} else if !has(lowNoisePrefix) {
		return nil
	}
	var own []imatrixfile.Entry
	for _, entry := range m.Entries {
		if name, found := strings.CutPrefix(entry.Name, prefix); found {
			entry.Name = name
			own = append(own, entry)
		}
	}
	m.Entries = own
	return nil
}
