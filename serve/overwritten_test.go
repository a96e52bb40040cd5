package serve

import (
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// twoModels returns two GGUFs of one size, and the answer of each to a request.
func twoModels(t *testing.T, request object) (files [2][]byte, answers [2]string) {
	for i := range files {
		path := filepath.Join(t.TempDir(), "model.gguf")
		checkpoint := testmodel.Write(t, testmodel.Options{Seed: uint64(i)})
		_, err := convert.Run(t.Context(), convert.Options{Model: checkpoint, Output: path})
		testenv.Must(t, err)
		s := start(t, Options{}, path)
		files[i], answers[i] = testenv.ReadFile(t, path), s.call(completions, request).bits()
		s.stop()
	}
	if answers[0] == answers[1] {
		t.Fatal("the two models answer alike")
	}
	return files, answers
}

func TestAModelThatIsOverwrittenIsLoadedAgain(t *testing.T) {
	request := greedy(digits(1, 300), 5)
	files, answers := twoModels(t, request)
	path := testenv.WriteFile(t, "model.gguf", string(files[0]))
	s := start(t, Options{DiskFolder: t.TempDir()}, path)
	s.call(completions, request).is(http.StatusOK)

	testenv.Must(t, os.WriteFile(path, files[1][:len(files[1])/2], 0o644))
	s.call(completions, request).is(http.StatusServiceUnavailable, "cannot be loaded")

	testenv.Must(t, os.WriteFile(path, files[1], 0o644))
	if got := s.call(completions, request); got.bits() != answers[1] || got.cached() != 0 {
		t.Errorf("with %d cached tokens, the answer is not the new model's", got.cached())
	}

	testenv.Must(t, os.WriteFile(path+".new", files[0], 0o644))
	testenv.Must(t, os.Rename(path+".new", path))
	if s.call(completions, request).bits() != answers[1] {
		t.Error("a rename has taken the old weights away")
	}
}

func TestWritingUnderRequestsMixesNoWeightsAndCachesNoWrongPage(t *testing.T) {
	if testenv.Engine() == "llama" {
		t.Skip("llama.cpp reads the file itself, and its answers depend on the batch")
	}
	request := greedy(digits(1, 300), 20)
	files, answers := twoModels(t, request)
	o := Options{DiskFolder: t.TempDir()}
	path := testenv.WriteFile(t, "model.gguf", string(files[0]))
	s := start(t, o, path)
	var clients sync.WaitGroup
	answered := make(chan struct{})
	for range 3 {
		clients.Go(func() {
			for range 8 {
				got := s.call(completions, request)
				failed := got.StatusCode >= http.StatusInternalServerError
				if !failed && got.bits() != answers[0] && got.bits() != answers[1] {
					t.Error("an answer is neither model's")
				}
				answered <- struct{}{}
			}
		})
	}
	for count := 1; count <= 3*8; count++ {
		<-answered
		if count%4 == 0 { // the other clients are within their requests
			testenv.Must(t, os.WriteFile(path, files[count/4%2], 0o644))
		}
	}
	clients.Wait()
	s.stop()

	for i, file := range files {
		s := start(t, o, testenv.WriteFile(t, "model.gguf", string(file)))
		if got := s.call(completions, request); got.bits() != answers[i] {
			t.Errorf("model %d answers otherwise after %d cached tokens", i, got.cached())
		}
		s.stop()
	}
}
