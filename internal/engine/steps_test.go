package engine_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// A missed fusion changes no result, so only this shows it.
func TestEachArchitectureLowersToTheRecordedSteps(t *testing.T) {
	for _, o := range testmodel.EachArchitecture() {
		src, err := source.Open(t.Context(), testmodel.Write(t, o), source.Options{})
		testenv.Must(t, err)
		spec, err := engine.Check(src)
		testenv.Must(t, err)
		testenv.Must(t, src.Close())
		var text strings.Builder
		blocks := spec.Graph.Layers[spec.Layers-1:]
		if slices.Contains(testmodel.Hybrids, o.Architecture) || spec.Graph.Carried > 0 {
			blocks = spec.Graph.Layers
		}
		for _, b := range blocks {
			fmt.Fprintf(&text, "# CPU\n%s\n# GPU\n", cpu.Compile(lower.Whole(b), cpu.Options{}))
			if onGPU, err := offload.Compile(b); err != nil {
				fmt.Fprintln(&text, err)
			} else {
				fmt.Fprint(&text, onGPU)
			}
		}

		path := filepath.Join("testdata", "steps", o.Architecture+".txt")
		if *update {
			testenv.Must(t, os.WriteFile(path, []byte(text.String()), 0o644))
		}
		if want := string(testenv.ReadFile(t, path)); text.String() != want {
			t.Errorf("%s lowers to\n%s\nwant\n%s", o.Architecture, &text, want)
		}
	}
}
