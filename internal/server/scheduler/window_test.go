package scheduler

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/server/kvdisk"
)

// The fake checks each position in the window, and that no more pages have their window part than may.
func TestSheddingWindowsChangesNoAnswer(t *testing.T) {
	const context = 12 * PageTokens
	folder := t.TempDir()
	rapid.Check(t, func(rt *rapid.T) {
		o := Options{
			Context: context, Pages: rapid.IntRange(12, 40).Draw(rt, "pages"),
			Concurrent:  rapid.IntRange(1, 4).Draw(rt, "concurrent"),
			BatchTokens: rapid.SampledFrom([]int{20, 64, 100}).Draw(rt, "batch"),
			DraftTokens: rapid.SampledFrom([]int{0, 5}).Draw(rt, "draft"),
			Window:      rapid.SampledFrom([]int{1, 21, 64, 65, 100}).Draw(rt, "window"),
		}
		o.Windows = LeastWindows(o.Window, o.BatchTokens) + rapid.IntRange(0, 4).Draw(rt, "spare windows")
		length := rapid.IntRange(1, context)
		rounds := rapid.SliceOfN(rapid.SliceOfN(rapid.Custom(func(rt *rapid.T) order {
			return order{
				Prompt: prompt(length.Draw(rt, "length"), length.Draw(rt, "fork"), 0),
				Tokens: rapid.IntRange(1, 80).Draw(rt, "tokens"),
			}
		}), 1, 3), 1, 4).Draw(rt, "rounds")
		dir, _ := os.MkdirTemp(folder, "")
		disk, err := kvdisk.Open(dir, 1<<20)
		if err != nil {
			rt.Fatal(err)
		}
		if rapid.Bool().Draw(rt, "disk") {
			o.Disk = disk
		}
		damaged := rapid.IntRange(0, 20).Draw(rt, "damaged block")
		var problems []string
		for range 2 {
			rapid.SyncTest(rt, func(*rapid.T) { problems = append(problems, runRounds(o, rounds)...) })
			if blocks, _ := filepath.Glob(filepath.Join(dir, "*", "*.kv")); damaged < len(blocks) {
				_ = os.Truncate(blocks[damaged], 200) // the test holds without it too
			}
		}
		if problems != nil {
			rt.Fatal(problems[0])
		}
	})
}

// runRounds submits each round's orders together, once those before have ended.
func runRounds(o Options, rounds [][]order) (problems []string) {
	r := newRig(o, true)
	for _, orders := range rounds {
		outcomes := r.submit(orders...)
		await(outcomes...)
		for _, out := range outcomes {
			if problem := out.problem(o.Context); problem != "" {
				problems = append(problems, problem)
			}
		}
	}
	synctest.Wait()
	r.require(r.Status().WindowsInUse == 0, "when idle its status is %+v", r.Status())
	r.Close()
	return append(problems, r.breaches...)
}
