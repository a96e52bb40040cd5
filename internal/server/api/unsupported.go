package api

import (
	"maps"
	"slices"
	"strings"
)

// This file accounts for the fields that no reader asked for. A name in its tables stands for a key anywhere,
// or with dots for the end of a path, whose places in lists are left out. docs/requests.md has the same list.

// harmless are the fields that cannot change an answer.
var harmless = []string{
	// Who asks, and the bookkeeping of a hosted service.
	"user", "metadata", "client_metadata", "safety_identifier", "store", "storage_routing", "service_tier", "speed",
	"inference_geo", "billing_policy", "diagnostics", "access_programs", "server_timeout_minutes", "request_id",
	"include_obfuscation",
	// Hints for caches and speculation, which change only the time that an answer takes.
	"cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prompt_cache_breakpoint",
	"cache_prompt", "n_cache_reuse", "id_slot", "slot_id", "prediction", "speculative", "backend_sampling",
	"t_max_prompt_ms", "eager_input_streaming",
	// What to keep when the context shifts. Here it never does: the answer ends.
	"n_keep", "n_discard", "options.num_keep",
	// How Ollama would load a model.
	"options.numa", "options.num_batch", "options.num_gpu", "options.main_gpu", "options.num_thread",
	"options.low_vram", "options.f16_kv", "options.use_mmap", "options.use_mlock", "options.logits_all",
	"options.vocab_only", "options.embedding_only",
	// Labels, and notes on what was said.
	"id", "status", "timestamp", "phase", "annotations", "content.citations", "system.citations", "input_extra.time",
	"json_schema.name", "json_schema.description", "format.name", "format.description",
	// Summaries and seals of reasoning, which is returned whole and plain.
	"reasoning.summary", "reasoning.generate_summary", "thinking.block_binding",
	// What to do about refusals and built-in tools, of which there are none.
	"fallbacks", "fallback_credit_token", "max_tool_calls",
}

const (
	onlyText   = "this server writes only text, and reads only text and images"
	inMessages = "this server takes images only in the messages of a chat"
	notStored  = "this server stores no conversations: send the whole of it each time"
	notHosted  = "this server has no such service"
	notSampled = "this server has no such sampler"
)

// reasons say why a known field is not supported.
var reasons = map[string]string{
	"audio": onlyText, "modalities": onlyText, "image": inMessages, "images": inMessages, "image_data": inMessages,
	"multimodal_data": inMessages, "width": onlyText, "height": onlyText, "steps": onlyText,
	"previous_response_id": notStored, "conversation": notStored, "background": notStored,
	"background_options": notStored, "thread": notStored, "resumption": notStored,
	"web_search_options": notHosted, "moderation": notHosted, "mcp_servers": notHosted, "container": notHosted,
	"compaction": notHosted, "context_management": notHosted, "reasoning_control": notHosted,
	"tfs_z": notSampled, "penalize_newline": notSampled, "penalize_nl": notSampled, "use_beam_search": notSampled,
	"lora":              "a fine-tune is chosen by its name in model",
	"grammar_lazy":      "a grammar holds from the first token",
	"grammar_triggers":  "a grammar holds from the first token",
	"shift":             "an answer ends when the context is full",
	"citations.enabled": "this server cannot tell which passage an answer rests on",
	"tools.async":       "the model waits for the result of each call",
	"task_budget":       "the model cannot be told of it: use max_tokens",
	"reasoning.mode":    notHosted, "reasoning.experimental": notHosted,
	"insecure": "the hub is reached only as the server is set to",
}

// neutral has, for some fields that are not supported, the JSON of the value that asks for nothing.
var neutral = map[string]string{
	"modalities": `["text"]`, "background": "false", "resumption": `{"type":"disabled"}`, "reasoning_control": "false",
	"tfs_z": "1", "penalize_newline": "true", "penalize_nl": "true", "use_beam_search": "false",
	"grammar_lazy": "false", "shift": "false", "citations.enabled": "false", "tools.async": "false",
	"insecure": "false", "width": "0", "height": "0", "steps": "0", "verbose": "false", "raw_scores": "false",
	"reasoning.mode": `"standard"`,
}

var reasonNames, neutralNames = longestFirst(reasons), longestFirst(neutral)

func longestFirst(table map[string]string) []string {
	return slices.SortedFunc(maps.Keys(table), func(a, b string) int { return len(b) - len(a) })
}

// settle accounts for each key that was not read, and returns the request's first fault.
func (r *reading) settle() error {
	for _, f := range r.objects {
		for _, m := range f.members {
			if r.err != nil {
				return r.err
			}
			if !m.read {
				field{raw: m.raw, owner: f, key: m.key}.unread()
			}
		}
	}
	return r.err
}

func (v field) unread() {
	path := v.path()
	reason := reasons[match(reasonNames, path)]
	switch {
	case v.empty() && (reason == "" || !v.isObject()): // An empty object turns on a feature such as web_search_options.
	case v.spells(neutral[match(neutralNames, path)]):
	case match(harmless, path) != "":
		v.ignore()
	case reason != "":
		v.refuse(reason)
	case v.owner.past || slices.Contains(v.owner.ignorable, "*"):
		// Clients and gateways add notes of their own to the turns that they send back.
		v.ignore()
	default:
		v.fail("is not a field that this route holds, and it may be meant to change the answer: "+
			"leave it out, or start the server with --ignore-field %.100s", path)
	}
}

func (v field) refuse(reason string) { v.fail("cannot be used, since %s", reason) }

// maxIgnored bounds the header that names the ignored fields.
const maxIgnored = 48

// ignore notes that the value has no effect.
func (v field) ignore() {
	r, path := v.owner.reading, v.path()
	if v.given() && len(r.ignored) < maxIgnored && !slices.Contains(r.ignored, path) {
		r.ignored = append(r.ignored, path)
	}
}

// dismiss ignores a whole object.
func (f *fields) dismiss() {
	f.members = nil
	f.self.ignore()
}

// path is the name without places in lists. llama-server's flat keys, such as speculative.n_max, count as their group.
func (v field) path() string {
	key, _, _ := strings.Cut(v.key, ".")
	if v.owner.self.key == "" {
		return key
	}
	return v.owner.self.path() + "." + key
}

// match returns the first of some names that a path ends with, or "".
func match(names []string, path string) string {
	for _, name := range names {
		if rest, ok := strings.CutSuffix(path, name); ok && (rest == "" || strings.HasSuffix(rest, ".")) {
			return name
		}
	}
	return ""
}

// spells compares the value with some short JSON, whatever its spacing and case.
func (v field) spells(wanted string) bool {
	if len(v.raw) > 100 {
		return false
	}
	return strings.EqualFold(strings.TrimSuffix(strings.Join(strings.Fields(v.raw), ""), ".0"), wanted)
}
