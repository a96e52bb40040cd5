package gputest

import (
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestADownloadLongerThanThePinnedMemoryArrivesWhole(t *testing.T) {
	m := open(t, rounded(t, testmodel.Options{}, "Q4_0"), onGPU)
	want := make([]float32, 9<<20+3)
	for i := range want {
		want[i] = float32(i)
	}
	q, got := m.Queue(), make([]float32, len(want))
	q.DownloadMany(m.Pool(), got, q.Fill(&gpu.Buffer{}, want))
	testenv.Must(t, q.Err())
	if !slices.Equal(got, want) {
		t.Error("the floats differ")
	}
}
