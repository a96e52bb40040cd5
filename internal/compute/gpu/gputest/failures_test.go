package gputest

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/serve"
)

func noting(s job.Settings, notes *[]string) job.Settings {
	s.Progress = func(e job.Event) { *notes = append(*notes, e.Message) }
	return s
}

// resultKernels lists all but the products, and those that are only timed.
func resultKernels(t *testing.T) (names []string) {
	for _, path := range must(filepath.Glob("../ptx/*.ptx")) {
		if name := filepath.Base(path); name == "limits.ptx" || strings.HasPrefix(name, "product_") {
			continue
		}
		for _, found := range regexp.MustCompile(`\.entry (\w+)`).FindAllSubmatch(testenv.ReadFile(t, path), -1) {
			names = append(names, string(found[1]))
		}
	}
	if len(names) < 15 {
		t.Fatalf("the kernels are %v", names)
	}
	return names
}

func TestAWrongKernelFailsTheSelfCheck(t *testing.T) {
	const variable = "ZQ_TEST_BROKEN_KERNEL"
	needRig(t)
	if os.Getenv(variable) == "" {
		// A check that has passed is not made again in the same process.
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), variable+"=1")
		if output, err := child.CombinedOutput(); err != nil {
			t.Errorf("%v: %s", err, output)
		}
		return
	}
	for _, kernel := range append(resultKernels(t), "graph") {
		rig.skip(kernel)
		if _, err := engine.GPUs(onGPU); err == nil || !strings.Contains(err.Error(), "self-check") {
			t.Fatalf("without %s the check gives %v", kernel, err)
		}
	}
	var notes []string
	path := rounded(t, testmodel.Options{}, "Q4_0")
	for _, kind := range []string{"lone", "narrow", "wide", "staged"} {
		rig.skip(kind + "_32_32_4")
		_, err := engine.Open(t.Context(), path, onGPU)
		testenv.WantError(t, err, "cuda:0", "self-check", "--device cpu")
	}
	auto := open(t, path, noting(job.Settings{Device: "auto"}, &notes))
	if auto.Device() != "cpu" || len(notes) != 1 || !strings.Contains(notes[0], "self-check") {
		t.Errorf("auto takes %s, and says %q", auto.Device(), notes)
	}
}

func TestAModelLargerThanTheGPU(t *testing.T) {
	needRig(t)
	path, tokens := testmodel.Write(t, testmodel.Options{Layers: 4}), randomTokens(6)
	want := sweepLogits(t, open(t, path, onCPU), tokens)
	defer rig.setMemory(1 << 30)
	rig.setMemory(8 << 20)
	m := open(t, path, onGPU)
	agree(t, "a block at a time", sweepLogits(t, m, tokens), want, 1e-3)
	_, err := m.NewSession(t.Context())
	testenv.WantError(t, err, "out of memory", "4 blocks", "MB are free", "--cpu-offload")
	m.Close()

	var notes []string
	m = open(t, path, noting(job.Settings{Device: "cuda", CPUOffload: true}, &notes))
	logits := must(must(m.NewSession(t.Context())).Next(t.Context(), tokens))
	agree(t, "some blocks", logits, want[5*m.Spec.Vocabulary:], 1e-3)
	if len(notes) != 1 || strings.Contains(notes[0], "4 of 4") || strings.Contains(notes[0], "0 of 4") ||
		m.Device() == "cpu" {
		t.Errorf("it says %q", notes)
	}
	m.Queue().Allocate(9e6)
	testenv.WantError(t, m.Err(), "9.0 MB more are needed", "MB are free", "--gpu-layers")
}

func TestTheRigCatchesAStrayAccess(t *testing.T) {
	needRig(t)
	q := openQueue(t)
	q.CopyBytes(q.Zeros(400), q.Zeros(396), 400)
	testenv.WantError(t, q.Err(), "ILLEGAL_ADDRESS")
}

func TestAServerEndsAfterAFatalError(t *testing.T) {
	needRig(t)
	models := []string{testmodel.Write(t, testmodel.Options{})}
	o := serve.Options{Settings: onGPU, Models: models, Address: "127.0.0.1:0"}
	o.Ready = func(string) { TestTheRigCatchesAStrayAccess(t) }
	_, err := serve.Run(t.Context(), o)
	testenv.WantError(t, err, "failed for good", "ILLEGAL_ADDRESS")
}

func TestWrongSettings(t *testing.T) {
	gpus(t)
	path := testmodel.Write(t, testmodel.Options{})
	for want, s := range map[string]job.Settings{
		"no cuda:99": {Device: "cuda:99"}, "gives out 3 blocks": {Device: "cuda", DeviceMap: []string{"0:3"}},
		"--device-map is": {Device: "cuda", DeviceMap: []string{"0", "0"}},
		"--gpu-layers is": {GPULayers: new(-1)}, "--device is": {Device: "cuda:"},
	} {
		_, err := engine.Open(t.Context(), path, s)
		testenv.WantError(t, err, want)
	}
}
