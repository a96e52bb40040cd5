package engine

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestWhatGoesToDiskGivesTheSameBits(t *testing.T) {
	tokens := randomTokens(40)
	chunks, folder := [][]int32{tokens, tokens[:17]}, t.TempDir()
	for _, architecture := range []string{"llama", "qwen3_moe", "deepseek_v4"} {
		path := testmodel.Write(t, testmodel.Options{Architecture: architecture})
		roomy, cramped := open(t, path, 1), open(t, path, 2)
		cramped.Within(Room{Folder: folder, Bytes: 1})
		results := func(m *Model) []any {
			return []any{
				sweepLogits(t, m, tokens, 3),
				must(m.Native().Backward(t.Context(), chunks, BackwardOptions{Fast: true})),
				slices.Clone(must(must(m.NewSession(t.Context())).Next(t.Context(), tokens))),
			}
		}
		if !reflect.DeepEqual(results(roomy), results(cramped)) {
			t.Errorf("%s gives other results from disk", architecture)
		}
		cramped.store.Close()
		if left := must(os.ReadDir(folder)); len(left) > 0 {
			t.Errorf("%s leaves %v", architecture, left)
		}
	}
}

func TestOnlyWhatExceedsTheRoomNeedsTheDisk(t *testing.T) {
	path, missing := testmodel.Write(t, testmodel.Options{}), filepath.Join(t.TempDir(), "missing")
	backward := func(spare int64, tokens int) error {
		m := open(t, path, 1)
		m.Within(Room{Folder: missing, Bytes: BlockBytes(m.Spec.Graph.Layers[0]) + spare})
		chunks := slices.Repeat([][]int32{randomTokens(8)}, tokens/8)
		_, err := m.Native().Backward(t.Context(), chunks, BackwardOptions{})
		return err
	}
	if err := backward(0, 8); err != nil {
		t.Errorf("a block that fits gives %v", err)
	}
	for name, err := range map[string]error{"weights": backward(-1, 8), "inputs": backward(0, 2048)} {
		if err == nil || !strings.Contains(err.Error(), "raise --memory") {
			t.Errorf("too many %s give %v", name, err)
		}
	}
}
