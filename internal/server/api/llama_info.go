package api

import (
	"net/http"
	"slices"
	"unicode/utf8"

	"github.com/zenlm/zq/internal/base/version"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/server/host"
)

func (x *exchange) properties() (host.Properties, error) {
	return x.Host.Properties(x.ctx, x.r.URL.Query().Get("model"), sample.LlamaDefaults())
}

// props gives the model's name for its path, since a client has no business with the server's folders.
func props(x *exchange) error {
	p, err := x.properties()
	if err != nil {
		return err
	}
	params := samplingObject(p.Sampling)
	params["n_predict"], params["max_tokens"] = -1, -1
	return x.reply(object{
		"default_generation_settings": object{"n_ctx": p.Context, "params": params},
		"total_slots":                 p.Slots, "model_alias": p.Name, "model_path": p.Name,
		"chat_template": p.Template, "bos_token": p.BOS, "eos_token": p.EOS,
		"modalities": object{"vision": p.Sees, "audio": false}, "is_sleeping": false,
		"build_info": "zq " + version.String(),
	})
}

// tokenizerInfo is vLLM's route, by which lm-eval finds that it needs no tokenizer of its own.
func tokenizerInfo(x *exchange) error {
	p, err := x.properties()
	if err != nil {
		return err
	}
	return x.reply(object{
		"bos_token": orNull(p.BOS), "eos_token": orNull(p.EOS),
		"chat_template": p.Template, "model_max_length": p.Context,
	})
}

func slots(x *exchange) error {
	query := x.r.URL.Query()
	all, err := x.Host.Slots(query.Get("model"))
	if err != nil {
		return err
	}
	free := slices.ContainsFunc(all, func(s host.Slot) bool { return !s.Busy })
	if !free && query.Get("fail_on_no_slot") != "" {
		return &host.Fault{Status: http.StatusServiceUnavailable, Message: "no slot is free"}
	}
	described := make([]object, len(all))
	for i, s := range all {
		described[i] = object{"id": i, "n_ctx": s.Context, "is_processing": s.Busy}
		if s.Busy {
			described[i]["id_task"], described[i]["n_prompt_tokens"] = s.Task, s.Prompt
			described[i]["n_prompt_tokens_cache"] = s.Cached
			described[i]["next_token"] = object{"has_next_token": true, "n_decoded": s.Output}
		}
	}
	return x.reply(described)
}

// maxListed limits the tokens that one request turns into text or pieces, each of which may be long.
const maxListed = 1 << 18

// tokenize takes llama-server's request, and vLLM's.
func tokenize(f *fields) action {
	var r decode.Request
	text, parses := "", true
	addsSpecial := f.get("add_special", "add_special_tokens").is(f.has("prompt"))
	if f.has("messages") {
		r = f.promptOfChat()
	} else {
		r.Model, text = f.get("model").text(), f.get("content", "prompt").text()
		parses = f.get("parse_special").is(true)
	}
	withPieces, withStrings := f.get("with_pieces").is(false), f.get("return_token_strs").is(false)
	return func(x *exchange) error {
		p, err := x.Host.Properties(x.ctx, r.Model, decode.Sampling{})
		if err != nil {
			return err
		}
		var tokens []int32
		if r.Messages != nil {
			tokens, _, err = x.Host.Tokenize(x.ctx, x.withImages(r))
		} else {
			tokens, err = x.Host.Encode(x.ctx, r.Model, text, addsSpecial, parses)
		}
		if err != nil {
			return err
		}
		reply := object{"tokens": orEmpty(tokens), "count": len(tokens), "max_model_len": p.Context}
		if !withPieces && !withStrings {
			return x.reply(reply)
		}
		if err := x.admitListing("with_pieces", tokens); err != nil {
			return err
		}
		pieces, err := x.Host.Pieces(x.ctx, r.Model, tokens)
		if err != nil {
			return err
		}
		if withPieces {
			reply["tokens"] = pieceList(tokens, pieces)
		}
		if withStrings {
			for i, piece := range pieces {
				pieces[i] = spelling(piece)
			}
			reply["token_strs"] = orEmpty(pieces)
		}
		return x.reply(reply)
	}
}

// admitListing accounts for a reply that is far larger than its request.
func (x *exchange) admitListing(param string, tokens []int32) error {
	if len(tokens) > maxListed {
		return host.Invalid(param, "%s is for up to %d tokens, and there are %d: send the text in parts",
			param, maxListed, len(tokens))
	}
	return x.share.grow(int64(len(tokens)) * entryBytes)
}

type tokenPiece struct {
	ID int32 `json:"id"`
	// Piece is a string, or the list of its bytes if those are no UTF-8.
	Piece any `json:"piece"`
}

func pieceList(tokens []int32, pieces []string) []tokenPiece {
	list := make([]tokenPiece, len(tokens))
	for i, piece := range pieces {
		list[i] = tokenPiece{tokens[i], piece}
		if !utf8.ValidString(piece) {
			list[i].Piece = byteList(piece)
		}
	}
	return list
}

// detokenize gives the text under llama-server's name, and vLLM's.
func detokenize(f *fields) action {
	model, tokens := f.get("model").text(), f.get("tokens").tokens()
	return func(x *exchange) error {
		if err := x.admitListing("tokens", tokens); err != nil {
			return err
		}
		text, err := x.Host.Detokenize(x.ctx, model, tokens)
		if err != nil {
			return err
		}
		return x.reply(object{"content": text, "prompt": text})
	}
}

func applyTemplate(f *fields) action {
	r := f.promptOfChat()
	return func(x *exchange) error {
		prompt, err := x.Host.ApplyTemplate(x.ctx, x.withImages(r))
		if err != nil {
			return err
		}
		return x.reply(object{"prompt": prompt})
	}
}
