package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func receive(t *testing.T, handle uint64) (e event) {
	testenv.Must(t, json.Unmarshal([]byte(next(handle, -1)), &e))
	return e
}

// finish returns a call's pieces, and its last event.
func finish(t *testing.T, format string, values ...any) (text string, last event) {
	handle := start(fmt.Sprintf(format, values...))
	defer end(handle)
	for last["result"] == nil && last["error"] == nil {
		last = receive(t, handle)
		piece, _ := last["piece"].(string)
		text += piece
	}
	return text, last
}

func TestAModelGeneratesUntilItIsClosed(t *testing.T) {
	model := testmodel.Scripted(t, ">", []string{">", "one", " two", " three"})
	_, opened := finish(t, `{"do": "open", "name": %q}`, model)
	generate := fmt.Sprintf(`{"do": "generate", "model": %v, "text": "a", "options": {"max_tokens": 2}}`,
		opened["result"])
	unread := start(generate)
	defer end(unread)
	if text, last := finish(t, "%s", generate); text != "one two" || last["result"] != true {
		t.Errorf("got %q and %v after %v", text, last, opened)
	}
	finish(t, `{"do": "close", "model": %v}`, opened["result"])
	e := receive(t, unread)
	for e["piece"] != nil {
		e = receive(t, unread)
	}
	if !strings.Contains(fmt.Sprint(e["error"]), "closed") {
		t.Errorf("an unfinished answer ends with %v", e)
	}
}

func TestEndingAJobLeavesNoFile(t *testing.T) {
	folder := t.TempDir()
	const options = `{"output": %q, "method": "rtn", "chunks": 2, "no_eval": true}`
	request := fmt.Sprintf(`{"do": "quantize", "name": %q, "options": `+options+`}`,
		testmodel.Write(t, testmodel.Options{}), filepath.Join(folder, "out.gguf"))
	handle := start(request)
	receive(t, handle)
	end(handle)
	if left, _ := os.ReadDir(folder); len(left) > 0 || receive(t, handle)["error"] == nil {
		t.Errorf("left %v, or the handle still works", left)
	}
	_, last := finish(t, "%s", request)
	size := len(testenv.ReadFile(t, filepath.Join(folder, "out.gguf")))
	if result, _ := last["result"].(map[string]any); result["bytes"] != float64(size) {
		t.Errorf("a file of %d bytes is reported as %v", size, last)
	}
}

func TestBadRequestsAreNamed(t *testing.T) {
	for request, want := range map[string]string{
		`{`: "not one that libzq knows", `{"do": "dance"}`: "dance",
		`{"do": "bench", "options": {"colour": 1}}`:         "colour",
		`{"do": "evaluate", "options": {"max_kld": "low"}}`: `"max_kld": it takes float64`,
	} {
		_, last := finish(t, "%s", request)
		if !strings.Contains(fmt.Sprint(last["error"]), want) || last["usage"] != true {
			t.Errorf("%s gives %v, want %q", request, last, want)
		}
	}
}
