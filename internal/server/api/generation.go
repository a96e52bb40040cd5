package api

import (
	"strconv"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode"
)

// generation reads the settings that OpenAI's, Anthropic's and llama-server's routes all take. Most are
// llama-server's and vLLM's additions, which clients of the first two send beside the official fields.
func (f *fields) generation() decode.Request {
	f.add(f.get("extra_params"))
	r := decode.Request{
		Model:            f.get("model").text(),
		Sampling:         f.sampling(),
		Stop:             append(f.get("stop").texts(), f.get("stop_sequences").texts()...),
		StopTokens:       f.get("stop_token_ids").tokens(),
		KeepStop:         f.get("include_stop_str_in_output").is(false),
		IgnoreStopTokens: f.get("ignore_eos").is(false),
		MinTokens:        orZero(f.get("min_tokens").integer(0, unbounded)),
		Special:          !f.get("skip_special_tokens").is(true),
		Preserved:        f.get("preserved_tokens").texts(),
		Indent:           orZero(f.get("n_indent").integer(0, unbounded)),
	}
	milliseconds := orZero(f.get("t_max_predict_ms").integer(-1, unbounded))
	r.MaxTime = time.Duration(max(milliseconds, 0)) * time.Millisecond
	for _, key := range []string{"max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"} {
		limitTokens(&r, f.get(key).integer(-1, unbounded))
	}
	f.get("logit_bias").biases(&r.Sampling)
	f.constraints(&r)
	return r
}

// limitTokens applies one more limit on the answer. A negative one is none, and 0 asks only for the prompt.
func limitTokens(r *decode.Request, limit *int) {
	switch {
	case limit == nil || *limit < 0:
	case *limit == 0:
		r.PromptOnly = true
	case r.MaxTokens == 0 || *limit < r.MaxTokens:
		r.MaxTokens = *limit
	}
}

// sampling reads the settings whose names all protocols share. The host checks their ranges.
func (f *fields) sampling() decode.Sampling {
	number := func(keys ...string) *float64 { return f.get(keys...).number(-unbounded, unbounded) }
	integer := func(key string) *int { return f.get(key).integer(-unbounded, unbounded) }
	return decode.Sampling{
		Temperature: number("temperature"), DynatempRange: number("dynatemp_range"),
		DynatempExponent: number("dynatemp_exponent"),
		TopK:             integer("top_k"), TopP: number("top_p"), MinP: number("min_p"), MinKeep: integer("min_keep"),
		TypicalP: number("typical_p"), TopNSigma: number("top_n_sigma"),
		XTCProbability: number("xtc_probability"), XTCThreshold: number("xtc_threshold"),
		RepeatPenalty: number("repeat_penalty", "repetition_penalty"), RepeatLastN: integer("repeat_last_n"),
		Presence: number("presence_penalty"), Frequency: number("frequency_penalty"),
		DryMultiplier: number("dry_multiplier"), DryBase: number("dry_base"),
		DryAllowedLength: integer("dry_allowed_length"), DryLastN: integer("dry_penalty_last_n"),
		DryBreakers: f.get("dry_sequence_breakers").texts(),
		Mirostat:    integer("mirostat"), MirostatTau: number("mirostat_tau"), MirostatEta: number("mirostat_eta"),
		AdaptiveTarget: number("adaptive_target"), AdaptiveDecay: number("adaptive_decay"),
		Samplers: f.get("samplers").texts(), Seed: f.get("seed").seed(),
	}
}

// seed returns nil for a random seed, which -1 asks for. Any 64 bits will do, with a sign or without.
func (v field) seed() *int64 {
	if !v.given() || v.raw == "-1" {
		return nil
	}
	if seed, err := strconv.ParseInt(v.raw, 10, 64); err == nil {
		return &seed
	}
	seed, err := strconv.ParseUint(v.raw, 10, 64)
	v.must(err == nil, "a whole number of 64 bits")
	return new(int64(seed))
}

// biases reads OpenAI's object, or llama-server's list of pairs. A key is a token or a text, and false is a ban.
func (v field) biases(s *decode.Sampling) {
	if v.empty() || !v.count(v.raw) {
		return
	}
	s.Bias, s.TextBias = map[int32]float32{}, map[string]float32{}
	bias := func(raw string) float32 {
		if raw == "false" {
			return -100
		}
		value, err := strconv.ParseFloat(raw, 64)
		v.must(err == nil && value <= unbounded, "made of numbers, or false for a ban")
		return float32(max(value, -100))
	}
	if !v.isList() {
		for key, raw := range v.pairs() {
			if token, err := strconv.ParseInt(key, 10, 32); err == nil {
				s.Bias[int32(token)] = bias(raw)
			} else {
				s.TextBias[strings.Clone(key)] = bias(raw)
			}
		}
		return
	}
	for item := range v.items() {
		var pair []field
		for half := range item.items() {
			pair = append(pair, half)
			item.must(len(pair) <= 2, "a pair of a token and a bias")
		}
		switch {
		case !item.must(len(pair) == 2, "a pair of a token and a bias"):
		case pair[0].isText():
			s.TextBias[pair[0].text()] = bias(pair[1].raw)
		default:
			s.Bias[pair[0].token()] = bias(pair[1].raw)
		}
	}
}

var anyObject = pyjson.Object{{Key: "type", Value: "object"}}

// constraints reads the fields that limit the answer's form.
func (f *fields) constraints(r *decode.Request) {
	structured := f.get("structured_outputs").object()
	for _, v := range []field{f.get("json_schema", "guided_json"), structured.get("json")} {
		if v.given() && v.constrains(r) {
			r.Schema = v.schema()
		}
	}
	for _, v := range []field{f.get("grammar", "guided_grammar", "ebnf"), structured.get("grammar")} {
		if !v.empty() && v.constrains(r) {
			r.Grammar = v.text()
		}
	}
	for _, v := range []field{f.get("regex", "guided_regex"), structured.get("regex")} {
		if !v.empty() && v.constrains(r) {
			r.Regex = v.text()
		}
	}
	for _, v := range []field{f.get("guided_choice"), structured.get("choice")} {
		if !v.empty() && v.constrains(r) {
			r.Among = v.texts()
		}
	}
	if v := structured.get("json_object"); v.is(false) && v.constrains(r) {
		r.Schema = anyObject
	}
	f.get("response_format").format(r)
}

// constrains makes the value the request's one constraint.
func (v field) constrains(r *decode.Request) bool {
	if r.ConstraintField != "" {
		v.fail("cannot be enforced together with %s: send one of them", r.ConstraintField)
		return false
	}
	r.ConstraintField = v.name()
	return true
}

// schema reads a JSON Schema, which vLLM's clients may have written into a string.
func (v field) schema() any {
	if v.isText() {
		v.raw = v.text()
	}
	schema := v.parsed()
	switch schema.(type) {
	case pyjson.Object, bool:
	default:
		v.fail("must be a JSON Schema")
	}
	return schema
}

// format reads the kind of answer that is wanted. Its schema is beside its type, or in json_schema.
func (v field) format(r *decode.Request) {
	format := v.object()
	kind := format.get("type").oneOf("text", "json_object", "json_schema")
	if kind == "text" || kind == "" {
		return
	}
	if format.has("json_schema") {
		format = format.get("json_schema").object()
	}
	format.get("strict").flag() // A schema is held in any case.
	switch schema := format.get("schema"); {
	case schema.given():
		v.constrains(r)
		r.Schema = schema.schema()
	case kind == "json_schema":
		schema.fail("is missing")
	case r.Schema == nil: // Otherwise json_object only repeats that the answer is JSON.
		v.constrains(r)
		r.Schema = anyObject
	}
}

func (v field) token() int32 {
	token, err := strconv.ParseInt(v.raw, 10, 32)
	v.must(err == nil, "a token id")
	return int32(token)
}

func (v field) tokens() []int32 {
	if !v.given() {
		return nil
	}
	tokens := make([]int32, 0, strings.Count(v.raw, ",")+1)
	for item := range v.items() {
		tokens = append(tokens, item.token())
	}
	return tokens
}

// prompts reads one prompt, or a list of them. A list that has a number is one prompt.
func (v field) prompts() (prompts []decode.Prompt) {
	if v.isList() && v.hasItem(field.isNumber) {
		return []decode.Prompt{v.prompt()}
	}
	for item := range v.each() {
		if item.enter() {
			prompts = append(prompts, item.prompt())
		}
	}
	if prompts == nil {
		v.fail("is missing: give a string, a list of tokens, or a list of either")
	}
	return prompts
}

func (v field) hasItem(wanted func(field) bool) bool {
	for item := range v.items() {
		if wanted(item) {
			return true
		}
	}
	return false
}

// prompt reads a string, a list of tokens, or llama-server's forms: a mix of both, or an object.
func (v field) prompt() decode.Prompt {
	switch {
	case v.isObject():
		return decode.Prompt{Text: v.object().get("prompt_string", "content").content("")}
	case !v.isList():
		return decode.Prompt{Text: v.text()}
	case !strings.Contains(v.raw, `"`):
		return decode.Prompt{Tokens: v.tokens()}
	}
	var parts []decode.Prompt
	for item := range v.items() {
		last := len(parts) - 1
		switch {
		case item.isText():
			item.enter()
			parts = append(parts, decode.Prompt{Text: item.text()})
		case last >= 0 && parts[last].Tokens != nil:
			parts[last].Tokens = append(parts[last].Tokens, item.token())
		default:
			item.enter()
			parts = append(parts, decode.Prompt{Tokens: []int32{item.token()}})
		}
	}
	return decode.Prompt{Parts: parts}
}
