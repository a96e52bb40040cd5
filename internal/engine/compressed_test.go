package engine

import (
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestACompressedPageHasOnlyItsShareOfTheRows(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v4"}), 1)
	m.CacheType = gguf.F16
	// One layer has 16 rows of 64 values with keys of 32, and one has half a row.
	if got, want := m.PageBytes(), 2*(16*(64+32)+64/2); got != want {
		t.Errorf("a page has %d bytes, want %d", got, want)
	}
}

func TestATableThatNamesNoExpertIsRefused(t *testing.T) {
	for _, expert := range []float32{-1, testmodel.Experts, 1 << 32} {
		damage := func(tensors map[string]*testmodel.Tensor) { tensors["layers.0.ffn.gate.tid2eid"].Values[1] = expert }
		m := open(t, testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v4", Edit: damage}), 1)
		_, err := must(m.NewSession(t.Context())).Next(t.Context(), []int32{0})
		testenv.WantError(t, err, "sends token 0 to expert")
	}
}
