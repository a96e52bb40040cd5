package layerwise

import (
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestSearchesFindTheirOwnLevelsAndNeverReturnToOne(t *testing.T) {
	for first := lowestLevel; first <= highestLevel; first++ {
		for second := lowestLevel; second <= highestLevel; second++ {
			var visited []int
			towards := func(best int) *search {
				return &search{level: new(0), loss: func(level int) (float32, error) {
					visited = append(visited, level)
					return float32(1 + (level-best)*(level-best)), nil
				}}
			}
			a, b := towards(first), towards(second)
			testenv.Must(t, descend(a, b))
			if *a.level != first || *b.level != second {
				t.Errorf("the searches for %d and %d found %d and %d", first, second, *a.level, *b.level)
			}
			visited = slices.Compact(visited)
			if different := slices.Compact(slices.Sorted(slices.Values(visited))); len(different) != len(visited) {
				t.Errorf("the searches for %d and %d went to the levels %v", first, second, visited)
			}
		}
	}
}
