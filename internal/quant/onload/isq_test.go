package onload

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/quant/damage"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func TestAModelOfTheSameSizeAndTimeIsQuantizedAgain(t *testing.T) {
	settings := job.Settings{Hub: job.Hub{CacheDir: t.TempDir()}}
	model := testmodel.Write(t, testmodel.Options{Context: 64})
	weights, past := filepath.Join(model, "model.safetensors"), time.Unix(1e9, 0)
	open := func() (path, fingerprint string) {
		m, err := Open(t.Context(), model, Recipe{Mix: "Q8_0"}, settings)
		testenv.Must(t, err)
		defer func() { testenv.Must(t, m.Close()) }()
		fingerprint, err = m.Fingerprint(t.Context(), 1)
		testenv.Must(t, err)
		return m.Paths[0], fingerprint
	}
	testenv.Must(t, os.Chtimes(weights, past, past))
	path, first := open()
	if again, _ := open(); again != path {
		t.Errorf("%s is not used again", path)
	}
	other := testenv.ReadFile(t, filepath.Join(testmodel.Write(t, testmodel.Options{Seed: 2}), "model.safetensors"))
	testenv.Must(t, errors.Join(os.WriteFile(weights, other, 0o644), os.Chtimes(weights, past, past)))
	if _, second := open(); second == first {
		t.Error("the old weights are used")
	}
}

func TestAResultThatWasAllowedToBeDamagedIsNotUsedByDefault(t *testing.T) {
	model := testmodel.Write(t, testmodel.Fragile)
	settings := job.Settings{Hub: job.Hub{CacheDir: t.TempDir()}, AllowDamaged: true}
	m, err := Open(t.Context(), model, Recipe{Mix: "Q2_K"}, settings)
	testenv.Must(t, err)
	testenv.Must(t, m.Close())
	settings.AllowDamaged = false
	if _, err := Open(t.Context(), model, Recipe{Mix: "Q2_K"}, settings); !errors.Is(err, damage.Err) {
		t.Errorf("the error is %v", err)
	}
}

func TestCalibrationAndRotationAreDoneOnceAndKeptApart(t *testing.T) {
	model, calibrations := testmodel.Write(t, testmodel.Options{Layers: 1, Width: 32, Context: 64}), 0
	settings := job.Settings{Hub: job.Hub{CacheDir: t.TempDir()}, AllowDamaged: true, Progress: func(e job.Event) {
		if e.Stage == "measuring tensors" && e.Done == e.Total {
			calibrations++
		}
	}}
	paths := map[string]bool{}
	for _, r := range []Recipe{{"Q4_0", false, false}, {"Q4_0", true, true}, {"Q4_0", true, true}} {
		m, err := Open(t.Context(), model, r, settings)
		testenv.Must(t, err)
		if _, rotated := m.Meta.Get("prism.hadamard.version"); rotated != r.Rotate {
			t.Errorf("%+v gives %s", r, m.Paths[0])
		}
		paths[m.Paths[0]] = true
		testenv.Must(t, m.Close())
	}
	if calibrations != 1 || len(paths) != 2 {
		t.Errorf("%d calibrations give %v", calibrations, paths)
	}
	_, err := Open(t.Context(), model, Recipe{Rotate: true}, settings)
	testenv.WantError(t, err, "--isq")
}
