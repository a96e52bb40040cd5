package serve

import (
	"path/filepath"
	"testing"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// A row for 128 tokens is made at the end of every second page, and stored in the next two.
func TestDeepSeekV4GoesOnFromEachBoundaryOfItsCompression(t *testing.T) {
	testenv.NeedOwnEngine(t, "pages of compressed attention")
	model := testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v4"})
	for _, kvType := range []string{"f32", "f16", "q8_0"} {
		o := Options{DiskFolder: t.TempDir(), KVType: kvType}
		for _, cached := range []int{0, 64, 128, 192, 256, 320} {
			request := greedy(digits(1, cached+65), 5)
			s, cold := start(t, o, model), start(t, Options{KVType: kvType}, model)
			got, want := s.call(completions, request), cold.call(completions, request)
			if got.cached() != cached || got.bits() != want.bits() {
				t.Errorf("%s: %d tokens are cached and not %d, or the answer differs", kvType, got.cached(), cached)
			}
			s.stop()
			cold.stop()
		}
	}
}

func TestDeepSeekV4DraftsFromItsCheckpointOrAFile(t *testing.T) {
	testenv.NeedOwnEngine(t, "pages of compressed attention")
	model, head := testmodel.Write(t, testmodel.EchoingDeepSeek()), filepath.Join(t.TempDir(), "head.gguf")
	task := convert.Options{Settings: job.Settings{OnlyMTP: true}, Model: model, Output: head}
	_, err := convert.Run(t.Context(), task)
	testenv.Must(t, err)
	requests := []object{greedy(digits(1, 100), 170), greedy(digits(2, 60), 150)}
	alone := together(start(t, Options{Concurrent: 1}, model), requests)
	for _, draft := range []string{"mtp", head} {
		s := start(t, Options{Draft: draft}, model)
		for i, got := range together(s, requests) {
			if got != alone[i] {
				t.Errorf("%s changes answer %d", draft, i)
			}
		}
		drafted, accepted := s.metric(`zq_tokens_total{kind="drafted"}`), s.metric(`zq_tokens_total{kind="accepted"}`)
		if accepted < drafted/4 || accepted == drafted {
			t.Errorf("%s: %d of %d guesses are right", draft, accepted, drafted)
		}
	}
}
