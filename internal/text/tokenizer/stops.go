package tokenizer

import (
	"slices"

	"github.com/zenlm/zq/gguf"
)

// stopSpellings end generation whatever the keys say, here as in llama.cpp.
var stopSpellings = []string{
	"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
	"<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "</s>", "<eos>", "<turn|>",
	"<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<｜end▁of▁sentence｜>",
	"[e~[", "<|ifm|im_end|>",
}

// recentStopSpellings are those that older builds of llama.cpp, such as b9222, do not stop at.
var recentStopSpellings = []string{"[e~[", "<|ifm|im_end|>"}

// glmStopSpellings open the next turn, which is how GLM ends its own: the second follows a call.
var glmStopSpellings = []string{"<|user|>", "<|observation|>"}

func isGLM(ids map[string]int32) bool {
	return lookup(ids, "[gMASK]") != none && lookup(ids, "<|observation|>") != none
}

// infillRoles are the tokens for filling in the middle, with llama.cpp's keys and, for a file
// that has none, its spellings.
var infillRoles = []struct {
	role            string
	keys, spellings []string
	stops           bool
}{
	{
		role: "fim_pre", keys: list("tokenizer.ggml.prefix_token_id", "tokenizer.ggml.fim_pre_token_id"),
		spellings: list("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>",
			"<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>"),
	},
	{
		role: "fim_suf", keys: list("tokenizer.ggml.suffix_token_id", "tokenizer.ggml.fim_suf_token_id"),
		spellings: list("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>",
			"<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>"),
	},
	{
		role: "fim_mid", keys: list("tokenizer.ggml.middle_token_id", "tokenizer.ggml.fim_mid_token_id"),
		spellings: list("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>",
			"<|code_middle|>", "<|middle|>", "<|plamo:fim_middle|>"),
	},
	{
		role: "fim_pad", keys: list("tokenizer.ggml.fim_pad_token_id"), stops: true,
		spellings: list("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
	},
	{
		role: "fim_rep", keys: list("tokenizer.ggml.fim_rep_token_id"), stops: true,
		spellings: list("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
	},
	{
		role: "fim_sep", keys: list("tokenizer.ggml.fim_sep_token_id"), stops: true,
		spellings: list("<|file_sep|>", "<|plamo:file_separator|>"),
	},
}

// markerIDs returns the ids of the tokens that look like markers, by their spelling.
func (t *Tokenizer) markerIDs() map[string]int32 {
	ids := map[string]int32{}
	for id, token := range t.tokens {
		if token != "" && slices.Contains([]byte(">]["), token[len(token)-1]) {
			ids[token] = int32(id)
		}
	}
	return ids
}

// loadStops finds the stop tokens. Those that are found by their spelling become control tokens,
// since some converters leave them unmarked.
func (t *Tokenizer) loadStops(meta *gguf.Metadata) {
	ids := t.markerIDs()
	listed, _ := meta.Ints(keyStops)
	t.stops = slices.Concat(listed, []int32{lookup(t.roles, "eos"), t.idOf(meta, keyEOT), t.idOf(meta, keyEOM)})
	spellings := stopSpellings
	if pre, _ := meta.String(keyPre); pre == "flint" || isGLM(ids) {
		spellings = slices.Concat(spellings, glmStopSpellings)
	}
	for _, spelling := range spellings {
		id, ok := ids[spelling]
		if !ok || spelling == "</s>" && t.isHTMLTag(id, ids) {
			continue
		}
		t.types[id] = typeControl
		t.stops = append(t.stops, id)
	}
	// In Harmony and Solar Open, <|end|> closes one of the messages within a turn.
	has := func(spelling string) bool { return lookup(ids, spelling) != none }
	if (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>")) {
		t.stops = slices.DeleteFunc(t.stops, func(id int32) bool { return id == lookup(ids, "<|end|>") })
	}
	t.loadInfill(meta, ids)
	t.stops = slices.DeleteFunc(t.stops, func(id int32) bool { return !t.has(id) })
	slices.Sort(t.stops)
	t.stops = slices.Compact(t.stops)
}

// isHTMLTag reports whether "</s>" is text, as in the vocabularies of Gemma and Qwen.
func (t *Tokenizer) isHTMLTag(id int32, ids map[string]int32) bool {
	if t.IsControl(id) {
		return false
	}
	for _, sign := range list("<|tool_response>", "<|plamo:eos|>") {
		if _, ok := ids[sign]; ok {
			return true
		}
	}
	opening, ok := ids["<s>"]
	return ok && !t.IsControl(opening) || slices.Contains(t.tokens, `<rfl:parameter name="`)
}

func (t *Tokenizer) loadInfill(meta *gguf.Metadata, ids map[string]int32) {
	for _, entry := range infillRoles {
		id := none
		for _, key := range entry.keys {
			if id == none {
				id = t.idOf(meta, key)
			}
		}
		for _, spelling := range entry.spellings {
			if spelled, ok := ids[spelling]; ok && id == none {
				id = spelled
				t.types[id] = typeControl
			}
		}
		if id == none {
			continue
		}
		t.roles[entry.role] = id
		if entry.stops {
			t.stops = append(t.stops, id)
		}
	}
}

// IsStop reports whether a token ends generation.
func (t *Tokenizer) IsStop(id int32) bool {
	_, found := slices.BinarySearch(t.stops, id)
	return found
}

// WithStop returns a tokenizer that is t, but stops at one more token.
func (t *Tokenizer) WithStop(id int32) *Tokenizer {
	at, found := slices.BinarySearch(t.stops, id)
	if found {
		return t
	}
	other := *t
	other.stops = slices.Insert(slices.Clone(t.stops), at, id)
	return &other
}
