package protocol

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"slices"

	"github.com/zenlm/zq/internal/host"
	"github.com/zenlm/zq/internal/pyjson"
)

func embeddings(x *exchange) error {
	f := x.body
	r := host.Embedding{Model: f.text("model"), Texts: f.prompts("input"), Dimensions: orZero(f.integer("dimensions", 1, unbounded))}
	r.Truncation = f.truncation()
	format := f.text("encoding_format")
	if format != "" && format != "float" && format != "base64" {
		f.fail("encoding_format", "must be float or base64")
	}
	if *f.err != nil {
		return *f.err
	}
	s, err := x.Host.Embed(x.ctx, r)
	if err != nil {
		return err
	}
	var data []object
	for i, values := range s.Values {
		item := object{"object": "embedding", "index": i, "embedding": values}
		if data = append(data, item); format == "base64" {
			bytes, _ := binary.Append(nil, binary.LittleEndian, values) // they have a fixed size
			item["embedding"] = base64.StdEncoding.EncodeToString(bytes)
		}
	}
	return x.reply(object{"object": "list", "model": s.Model, "data": data, "usage": object{"prompt_tokens": s.Tokens, "total_tokens": s.Tokens}})
}

// rerank is the route that Jina, Cohere and llama.cpp have.
func rerank(x *exchange) error {
	f := x.body
	var documents []string
	items, _ := typed[[]any](f, "documents", "a list")
	for _, item := range items {
		if wrapped, ok := item.(pyjson.Object); ok {
			item = wrapped.Get("text")
		}
		text, ok := item.(string)
		if documents = append(documents, text); !ok {
			f.fail("documents", "must be strings, or objects with a text")
		}
	}
	r := host.Ranking{Model: f.text("model"), Query: f.needed("query"), Documents: documents, Truncation: f.truncation()}
	top, quotes := f.integer("top_n", 1, unbounded), f.is("return_documents", false)
	if *f.err != nil {
		return *f.err
	}
	s, err := x.Host.Rank(x.ctx, r)
	if err != nil {
		return err
	}
	var results []object
	for i, value := range s.Values {
		if results = append(results, object{"index": i, "relevance_score": value[0]}); quotes {
			results[i]["document"] = object{"text": documents[i]}
		}
	}
	slices.SortStableFunc(results, func(a, b object) int {
		return cmp.Compare(b["relevance_score"].(float32), a["relevance_score"].(float32))
	})
	results = results[:min(len(results), cmp.Or(orZero(top), len(results)))]
	return x.reply(object{"object": "list", "model": s.Model, "results": results, "usage": object{"prompt_tokens": s.Tokens, "total_tokens": s.Tokens}})
}

// tokenize takes llama.cpp's request, and vLLM's.
func tokenize(x *exchange) error {
	f := x.body
	r := host.Request{Model: f.text("model"), Prompts: []host.Prompt{{Text: cmp.Or(f.text("content"), f.text("prompt"))}}}
	if f.get("messages") != nil {
		r = f.chatRequest()
	}
	special := f.is("add_special", f.is("add_special_tokens", f.get("prompt") != nil))
	if *f.err != nil {
		return *f.err
	}
	tokens, limit, err := x.Host.Tokenize(x.ctx, r, special)
	if err != nil {
		return err
	}
	return x.reply(object{"tokens": tokens, "count": len(tokens), "max_model_len": limit})
}

func modelObject(o host.Offer) object {
	described := object{"id": o.Name, "object": "model", "created": o.Added.Unix(), "owned_by": "zq"}
	if o.Context > 0 {
		described["max_model_len"] = o.Context
	}
	return described
}

func listModels(x *exchange) error {
	data := []object{}
	for _, o := range x.Host.Offers() {
		data = append(data, modelObject(o))
	}
	return x.reply(object{"object": "list", "data": data})
}

func showModel(x *exchange) error {
	d, err := x.Host.Details(x.ctx, x.r.PathValue("name"))
	if err != nil {
		return err
	}
	return x.reply(modelObject(d.Offer))
}
