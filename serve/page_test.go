package serve

import (
	"net/http"
	"path/filepath"
	"reflect"
	"regexp"
	"testing"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// conformance/test_chat_page.py tries the page in a browser.
func TestThePageIsOneDocumentThatParsesNoMarkup(t *testing.T) {
	html, policy := chatPage()
	found := regexp.MustCompile(`(src|href)="[^d]|innerHTML|insertAdjacentHTML|@import`).FindString(html)
	if found != "" {
		t.Errorf("the page has %q", found)
	}
	elements := len(regexp.MustCompile(`</(script|style)`).FindAllString(html, -1))
	hashes := len(regexp.MustCompile(`'sha256-`).FindAllString(policy, -1))
	files, err := pageFiles.ReadDir("page")
	if err != nil || hashes != elements || hashes != len(files)-1 {
		t.Errorf("%d files are in %d elements, with %d hashes: %v", len(files), elements, hashes, err)
	}
}

func TestAFolderOffersOnlyModelsEachWithItsTask(t *testing.T) {
	folder := t.TempDir()
	for name, architecture := range map[string]string{"chat": "llama", "embedder": "bert"} {
		checkpoint := testmodel.Write(t, testmodel.Options{Architecture: architecture, Layers: 1})
		output := filepath.Join(folder, name+".gguf")
		_, err := convert.Run(t.Context(), convert.Options{Model: checkpoint, Output: output})
		testenv.Must(t, err)
	}
	for _, kind := range []string{"imatrix", "adapter", "mmproj"} {
		meta := &gguf.Metadata{}
		meta.Set("general.architecture", "llama")
		meta.Set("general.type", kind)
		writer, err := gguf.Create(filepath.Join(folder, "a-"+kind+".gguf"), meta, nil)
		testenv.Must(t, err)
		testenv.Must(t, writer.Commit())
	}
	s := start(t, Options{Folder: folder})
	tasks := map[any]any{}
	for _, offer := range s.call("/v1/models", nil).is(http.StatusOK).get("data").([]any) {
		tasks[at(offer, "id")] = at(offer, "task")
	}
	if want := (map[any]any{"chat": "generate", "embedder": "embed"}); !reflect.DeepEqual(tasks, want) {
		t.Errorf("the models are %v", tasks)
	}
	// With no name, a request is for the first model, and not for the first file.
	s.call(completions, greedy("a", 1)).is(http.StatusOK)
}
