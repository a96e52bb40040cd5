package language

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model"
)

const rankingKey = "tokenizer.chat_template.rerank"

// joints are the tokens around a ranker's query and document, or an embedder's text.
type joints struct{ before, between, after []int32 }

func (l *Language) joints() (j joints, err error) {
	template, templated := l.meta.String(rankingKey)
	if templated && l.Pooling == model.Rank {
		before, rest, _ := strings.Cut(template, "{query}")
		between, after, found := strings.Cut(rest, "{document}")
		if !found {
			return j, fmt.Errorf("%s has no {query} followed by {document}: set it with \"zq edit\"", rankingKey)
		}
		for part, text := range map[*[]int32]string{&j.before: before, &j.between: between, &j.after: after} {
			if *part, err = l.Tokenizer.Encode(text, true); err != nil {
				return j, err
			}
		}
		return j, nil
	}
	if bos, added := l.Tokenizer.BOS(); added {
		j.before = []int32{bos}
	}
	if eos, added := l.Tokenizer.EOS(); added {
		j.after = []int32{eos}
	}
	if l.Pooling == model.Rank {
		j.between = j.after
	}
	return j, nil
}

// Pair tokenizes a query and a document for a ranker. Both stay plain text.
func (l *Language) Pair(query, document string) ([]int32, error) {
	j, err := l.joints()
	if err != nil {
		return nil, err
	}
	// A token may span a joint's text and the user's, so all between two markers is encoded together.
	var ids []int32
	var text strings.Builder
	flush := func() {
		if more, failure := l.Tokenizer.Encode(text.String(), false); err == nil {
			ids, err = append(ids, more...), failure
		}
		text.Reset()
	}
	for i, joint := range [][]int32{j.before, j.between, j.after} {
		for _, id := range joint {
			if l.Tokenizer.IsAdded(id) {
				flush()
				ids = append(ids, id)
			} else {
				text.Write(l.Tokenizer.Piece(id))
			}
		}
		text.WriteString([]string{query, document, ""}[i])
	}
	flush()
	return ids, err
}

// frame returns a function that makes a model's input of each chunk of running text. A
// ranker's queries are by turns quoted from the document and the words before it, so
// that its scores vary.
func (l *Language) frame(length int) (func(index int, text []int32) []int32, error) {
	const leastText, longestQuery = 4, 12
	j, err := l.joints()
	room := length - len(j.before) - len(j.between) - len(j.after)
	if err == nil && room < leastText {
		err = fmt.Errorf("the model's markers and prompt take %d of a chunk's %d tokens: use a --ctx of %d or more", length-room, length, length-room+leastText)
	}
	return func(index int, text []int32) []int32 {
		if bos, added := l.Tokenizer.BOS(); added && text[0] == bos {
			text = text[1:]
		}
		if l.Pooling != model.Rank {
			return slices.Concat(j.before, text[:room], j.after)
		}
		size := min(longestQuery, room/leastText)
		query, document := text[:size], text[size:room]
		if index%2 == 0 {
			query = document[size:][:size]
		}
		return slices.Concat(j.before, query, j.between, document, j.after)
	}, err
}
