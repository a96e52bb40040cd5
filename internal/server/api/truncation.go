package api

import (
	"strings"

	"github.com/zenlm/zq/internal/server/host"
)

// truncation reads how a request to embed or rank wants long inputs cut, in the words of each API that has some.
func (f *fields) truncation() host.Truncation {
	t := host.Truncation{
		// Cohere and vLLM.
		DocumentTokens: orZero(f.get("max_tokens_per_doc").integer(0, unbounded)),
		QueryTokens:    orZero(f.get("max_tokens_per_query").integer(0, unbounded)),
	}
	// Cohere's limit is a request to cut long documents, and its default of 4096 is more than many models read.
	t.Allowed = t.DocumentTokens > 0

	// vLLM, for which -1 is the model's own limit.
	if tokens := f.get("truncate_prompt_tokens").integer(-1, unbounded); tokens != nil {
		t.Allowed, t.Tokens = true, max(*tokens, 0)
		if *tokens == 0 {
			f.get("truncate_prompt_tokens").fail("must be above 0, or -1 for the model's own limit")
		}
	}
	// Text Embeddings Inference, Jina and Voyage.
	for _, key := range []string{"truncate", "truncation"} {
		if f.get(key).is(false) {
			t.Allowed = true
		}
	}
	// vLLM, and Text Embeddings Inference.
	for _, key := range []string{"truncation_side", "truncation_direction"} {
		switch side := strings.ToLower(f.get(key).text()); side {
		case "":
		case "left", "right":
			t.Side = side
		default:
			f.get(key).fail("must be left or right")
		}
	}
	if chunks := f.get("max_chunks_per_doc"); chunks.given() {
		chunks.fail("is not supported: split the documents, or cut them with max_tokens_per_doc")
	}
	return t
}
