package api

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

// inputs reads the texts to embed.
func (v field) inputs() []decode.Prompt {
	prompts := v.prompts()
	mixed := slices.ContainsFunc(prompts, func(p decode.Prompt) bool { return p.Parts != nil })
	v.must(!mixed, "text or tokens, and not a mix of both in one input")
	return prompts
}

// embedding makes the action for a request to embed, whose reply is shaped from the vectors as they are to be sent.
func (f *fields) embedding(shape func(s host.Summaries, vectors []any) any) action {
	r := host.Embedding{
		Model: f.get("model").text(), Texts: f.get("input", "content").inputs(),
		Dimensions: orZero(f.get("dimensions").integer(1, unbounded)), Truncation: f.truncation(),
	}
	packs := f.get("encoding_format").oneOf("float", "base64") == "base64"
	v := f.get("embd_normalize")
	norm := *cmp.Or(v.integer(-1, 1000), new(2))
	if norm < 0 {
		v.fail("cannot be -1, since this server's vectors are always normalized")
	}
	return func(x *exchange) error {
		s, err := x.Host.Embed(x.ctx, r)
		if err != nil {
			return err
		}
		vectors := make([]any, len(s.Values))
		for i, values := range s.Values {
			rescale(values, norm)
			vectors[i] = values
			if packs {
				bytes, _ := binary.Append(nil, binary.LittleEndian, values) // They have a fixed size.
				vectors[i] = base64.StdEncoding.EncodeToString(bytes)
			}
		}
		return x.reply(shape(s, vectors))
	}
}

// rescale gives a vector of Euclidean length 1 that length under another p-norm. As in llama.cpp, the norm 0
// makes the largest value 32760.
func rescale(values []float32, p int) {
	largest := 0.0
	for _, value := range values {
		largest = max(largest, math.Abs(float64(value)))
	}
	if p == 2 || largest == 0 {
		return
	}
	length := largest / 32760
	if p > 0 {
		sum := 0.0
		for _, value := range values {
			sum += math.Pow(math.Abs(float64(value))/largest, float64(p))
		}
		length = largest * math.Pow(sum, 1/float64(p))
	}
	for i, value := range values {
		values[i] = float32(float64(value) / length)
	}
}

func pooledUsage(s host.Summaries) object {
	return object{"prompt_tokens": s.Tokens, "total_tokens": s.Tokens}
}

func embeddings(f *fields) action {
	return f.embedding(func(s host.Summaries, vectors []any) any {
		data := make([]object, len(vectors))
		for i, vector := range vectors {
			data[i] = object{"object": "embedding", "index": i, "embedding": vector}
		}
		return object{"object": "list", "model": s.Model, "data": data, "usage": pooledUsage(s)}
	})
}

func llamaEmbeddings(f *fields) action {
	return f.embedding(func(_ host.Summaries, vectors []any) any {
		data := make([]object, len(vectors))
		for i, vector := range vectors {
			data[i] = object{"index": i, "embedding": []any{vector}}
		}
		return data
	})
}

// eitherEmbeddings serves the path that is llama-server's own, and OpenAI's without /v1, whose clients always
// send a model and an input.
func eitherEmbeddings(f *fields) action {
	if f.has("model") && f.has("input") {
		return embeddings(f)
	}
	return llamaEmbeddings(f)
}

// passage reads a string, or an object with a text.
func (v field) passage() string {
	if v.isObject() {
		v = v.object().get("text")
	}
	if !v.given() {
		v.fail("is missing")
	}
	return v.content("\n")
}

// rerank is the route that Jina, Cohere and llama-server have. With "texts" it is that of Text Embeddings Inference.
func rerank(f *fields) action {
	query := f.get("query")
	r := host.Ranking{Model: f.get("model").text(), Query: query.passage(), Truncation: f.truncation()}
	if r.Query == "" {
		query.fail("is missing")
	}
	for item := range f.get("documents", "texts").items() {
		if item.enter() {
			r.Documents = append(r.Documents, item.passage())
		}
	}
	top := *cmp.Or(f.get("top_n", "top_k").integer(1, unbounded), new(unbounded))
	quotes, bare := f.get("return_documents", "return_text").is(false), f.has("texts")
	return func(x *exchange) error {
		s, err := x.Host.Rank(x.ctx, r)
		if err != nil {
			return err
		}
		order := make([]int, len(s.Values))
		for i := range order {
			order[i] = i
		}
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(s.Values[b][0], s.Values[a][0]) })
		var results []object
		for _, i := range order[:min(top, len(order))] {
			results = append(results, ranked(i, s.Values[i][0], r.Documents[i], quotes, bare))
		}
		if bare {
			return x.reply(results)
		}
		return x.reply(object{"object": "list", "model": s.Model, "results": results, "usage": pooledUsage(s)})
	}
}

func ranked(index int, score float32, text string, quotes, bare bool) object {
	switch {
	case bare && quotes:
		return object{"index": index, "score": score, "text": text}
	case bare:
		return object{"index": index, "score": score}
	case quotes:
		return object{"index": index, "relevance_score": score, "document": object{"text": text}}
	}
	return object{"index": index, "relevance_score": score}
}
