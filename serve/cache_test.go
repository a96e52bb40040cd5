package serve

import (
	"bufio"
	"context"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func blockFiles(dir string) (paths []string) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		if strings.HasSuffix(path, ".kv") {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
}

func TestACachedAnswerEqualsAColdOneAfterARestart(t *testing.T) {
	all := append([]string{"llama"}, testmodel.Unusual...)
	if testenv.Engine() != "llama" {
		all = append(all, testmodel.Recent...)
	}
	for _, architecture := range all {
		model := testmodel.Write(t, testmodel.ForLlama(architecture))
		o := Options{DiskFolder: t.TempDir(), KVType: "q8_0"}
		request := greedy(digits(1, 300), 20)
		// llama.cpp cannot quantize heads so narrow, and wants certain tokens of a model named phi3.
		if testenv.Engine() == "llama" {
			testenv.Must(t, os.Rename(model, filepath.Join(filepath.Dir(model), "model")))
			model, o.KVType = filepath.Join(filepath.Dir(model), "model"), "f32"
		}
		first := start(t, o, model)
		cold := first.call(completions, request)
		warm := first.call(completions, request)
		first.stop()
		second := start(t, o, model)
		again := second.call(completions, request)
		fromDisk := second.metric(`zq_cached_tokens_total{tier="disk"}`)
		if cold.cached() != 0 || warm.cached() != 299 || again.cached() != 299 || fromDisk != 299 {
			t.Errorf("%s: %d, %d and %d tokens are cached", architecture, cold.cached(), warm.cached(), again.cached())
		}
		if warm.bits() != cold.bits() || again.bits() != cold.bits() {
			t.Errorf("%s: the answers differ", architecture)
		}
		if second.call(completions, greedy(digits(1, 200)+"other", 1)).cached() != 200 {
			t.Errorf("%s: a prefix is not reused to its end", architecture)
		}
		second.stop()
		if len(blockFiles(o.DiskFolder)) != 6 {
			t.Errorf("%s: there are %d blocks", architecture, len(blockFiles(o.DiskFolder)))
		}
	}
}

// The pool holds half of the context in whole pages.
func TestSlidingLayersKeepOnlyTheirWindow(t *testing.T) {
	if testenv.Engine() == "llama" {
		t.Skip("llama.cpp's pages have no part for the sliding layers")
	}
	const fullBytes, windowBytes = 32 << 10, 64 << 10 // of a page
	model := testmodel.Write(t, testmodel.Options{Architecture: "gemma4_text", Context: 2048})
	folder, long := t.TempDir(), digits(1, 1900)
	requests := []object{greedy(long, 70), greedy(long[:1880]+"other", 9), greedy(long[:500]+"other", 9)}
	ample := start(t, Options{DiskFolder: folder}, model)
	var cold []reply
	for _, request := range requests {
		cold = append(cold, ample.call(completions, request))
	}
	ample.stop()
	check := func(o Options, cached ...int) {
		o.Context, o.KVBytes, o.Lookup = 2048, 32*fullBytes+8*windowBytes, true
		s := start(t, o, model)
		for i, index := range []int{0, 0, 1, 2} {
			got := s.call(completions, requests[index])
			if got.bits() != cold[index].bits() || got.cached() != cached[i] {
				t.Errorf("request %d has %d tokens cached, want %d, or its answer differs", i, got.cached(), cached[i])
			}
		}
		s.stop()
	}
	check(Options{}, 0, 1899, 1880, 0) // the last parts from the others where the window is gone
	check(Options{DiskFolder: folder}, 1899, 1899, 1882, 502)
}

func TestNothingIsReusedUnderAnotherState(t *testing.T) {
	model, folder, request := testmodel.Write(t, testmodel.Options{}), t.TempDir(), greedy(digits(1, 200), 2)
	directions := testenv.WriteFile(t, "directions", strings.Repeat("\x00\x00\x00\x3e", 2*64))
	for i, c := range []struct {
		Options
		model string
	}{
		{Options{}, model}, {Options{}, testmodel.Write(t, testmodel.Options{Seed: 1})},
		{Options{KVType: "f16"}, model}, {Options{RopeScaling: "linear:2"}, model},
		{Options{Steering: job.Steering{Path: directions, Scale: 1}}, model},
		{Options{Steering: job.Steering{Path: directions, Scale: 2}}, model},
	} {
		c.DiskFolder = folder
		if c.Steering.Path != "" && testenv.Engine() == "llama" { // which takes no raw file
			continue
		}
		s := start(t, c.Options, c.model)
		if cached := s.call(completions, request).is(http.StatusOK).cached(); cached != 0 {
			t.Errorf("case %d reuses %d tokens", i, cached)
		}
		s.stop()
	}
}

func TestDamageAndAFullDiskGiveTheRightAnswer(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	o, request := Options{DiskFolder: t.TempDir()}, greedy(digits(1, 300), 5)
	s := start(t, o, model)
	want := s.call(completions, request).bits()
	s.stop()
	for _, path := range blockFiles(o.DiskFolder) {
		if data := testenv.ReadFile(t, path); strings.HasPrefix(filepath.Base(path), "2-") {
			data[len(data)/2] ^= 1
			testenv.Must(t, os.WriteFile(path, data, 0o600))
		}
	}
	s = start(t, o, model)
	// No block can be written while a folder has the name of the file under construction.
	testenv.Must(t, os.MkdirAll(filepath.Join(o.DiskFolder, "blocks", "writing", "taken"), 0o700))
	if got := s.call(completions, request); got.bits() != want || got.cached() != 128 {
		t.Errorf("%d tokens are cached, and the answer is %s", got.cached(), got.bits())
	}
}

func TestACommonPrefixIsReused(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{Template: toolTemplate}))
	system := func(value string) string {
		return "x-anthropic-billing-header: v=1; cch=" + value + ";\n" + digits(1, 150)
	}
	opening := turns("system", system("aaaaa"), "user", digits(2, 50))
	first := s.call(chats, object{"messages": opening, "max_tokens": 30}).count("usage.prompt_tokens")
	for name, c := range map[string]struct {
		messages []object
		least    int
	}{
		"another cch":   {turns("system", system("bbbbb"), "user", digits(2, 50)), first - 1},
		"a changed end": {turns("system", system("ccccc"), "user", digits(2, 40)+"x"), 190},
		"dropped reasoning": {
			turns("system", system("ddddd"), "user", digits(2, 50),
				"assistant", "<think>hm</think>Yes", "user", "more"), first,
		},
		"a late system turn": {turns("system", system("eeeee"), "user", digits(2, 50), "system", "mind"), 200},
	} {
		got := s.call(chats, object{"messages": c.messages, "max_tokens": 1}).is(http.StatusOK).cached()
		if got < c.least {
			t.Errorf("%s: %d of %d tokens are cached", name, got, first)
		}
	}
}

// together sends the requests at once.
func together(s running, requests []object) []string {
	answers := make([]string, len(requests))
	var group sync.WaitGroup
	for i, request := range requests {
		group.Go(func() { answers[i] = s.call(completions, request).bits() })
	}
	group.Wait()
	return answers
}

func TestBatchesCachesAndDraftsChangeNoAnswer(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	var requests []object
	var alone []string
	for i := range 9 {
		requests = append(requests, greedy(digits(i%5, 100+20*i), 150))
		// On a GPU, llama.cpp's logits differ between batches by enough to change some draw.
		if i%2 == 1 && testenv.OnEngine(job.Settings{}).Device == "" {
			requests[i]["temperature"], requests[i]["seed"] = 0.7, i
		}
		s := start(t, Options{}, model)
		alone = append(alone, s.call(completions, requests[i]).bits())
		s.stop()
	}
	const pageBytes = 2 * 2 * 2 * 32 * 64 * 4
	for name, o := range map[string]Options{
		"roomy":   {Settings: job.Settings{Threads: 2}},
		"cramped": {KVBytes: 9 * pageBytes, BatchTokens: 50},
		"on disk": {KVBytes: 9 * pageBytes, DiskFolder: t.TempDir()},
		"lookup":  {Lookup: true, Concurrent: 3}, "draft": {Draft: model, Concurrent: 2, KVBytes: 9 * pageBytes},
	} {
		s := start(t, o, model)
		for i, got := range together(s, requests) {
			if got != alone[i] {
				t.Errorf("%s: answer %d differs", name, i)
			}
		}
		if accepted := s.metric(`zq_tokens_total{kind="accepted"}`); (accepted > 0) != (o.Lookup || o.Draft != "") {
			t.Errorf("%s: %d guesses were taken", name, accepted)
		}
		s.await("zq_kv_used_bytes", func(bytes int) bool { return bytes == 0 })
	}
}

func TestARetryGoesOnFromACancelledPrefill(t *testing.T) {
	const length = 12000
	s := start(t, Options{BatchTokens: 64}, testmodel.Write(t, testmodel.Options{Context: 16384}))
	ctx, cancel := context.WithCancel(t.Context())
	request := greedy(digits(1, length), 1)
	request["stream"], request["return_progress"] = true, true
	response, err := http.DefaultClient.Do(s.request(ctx, completions, request))
	testenv.Must(t, err)
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		if strings.Contains(lines.Text(), `"processed":128`) {
			break
		}
	}
	cancel()
	_ = response.Body.Close()
	s.await("zq_sequences_running", func(count int) bool { return count == 0 })
	if cached := s.call(completions, greedy(digits(1, length), 1)).cached(); cached == 0 || cached > length*3/4 {
		t.Errorf("%d tokens are cached", cached)
	}
}
