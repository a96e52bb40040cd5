package serve

import (
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestALongInputIsNamedOrCutAsAsked(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Architecture: "bert", Context: 64})
	for name, text := range map[string]string{
		"modules.json":              `[{"type": "sentence_transformers.models.Transformer", "path": ""}]`,
		"sentence_bert_config.json": `{"max_seq_length": 16}`,
	} {
		testenv.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	s := start(t, Options{Ollama: true}, dir)
	const openAI, ollama = "/v1/embeddings", "/api/embed"
	long := digits(1, 40)
	embed := func(path string, fields object) reply {
		body := object{"input": []string{"a", long}}
		maps.Copy(body, fields)
		return s.call(path, body)
	}
	embed(openAI, nil).is(http.StatusBadRequest, "input[1] is too long", "16 tokens", "context_length_exceeded")
	embed(ollama, object{"truncate": false}).is(http.StatusBadRequest, "input[1] is too long")
	embed(openAI, object{"truncate_prompt_tokens": 0}).is(http.StatusBadRequest, "truncate_prompt_tokens")
	embed(openAI, object{"truncation_side": "up"}).is(http.StatusBadRequest, "truncation_side")

	// This tokenizer adds no markers, and each digit is a token.
	for _, c := range []struct {
		path   string
		fields object
		kept   string
	}{
		{ollama, nil, long[:16]},
		{ollama, object{"options": object{"num_ctx": 5}}, long[:5]},
		{openAI, object{"truncate": true}, long[:16]},
		{openAI, object{"truncate_prompt_tokens": -1}, long[:16]},
		{openAI, object{"truncate_prompt_tokens": 7, "truncation_side": "left"}, long[33:]},
	} {
		place := map[string]string{openAI: "data.1.embedding", ollama: "embeddings.1"}[c.path]
		got := embed(c.path, c.fields).is(http.StatusOK).get(place)
		want := s.call(openAI, object{"input": c.kept}).is(http.StatusOK).get("data.0.embedding")
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s with %v does not embed %q", c.path, c.fields, c.kept)
		}
	}
}
