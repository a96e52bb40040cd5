package prompt

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/arch"
)

const rankingKey = "tokenizer.chat_template.rerank"

// joints are the tokens around a ranker's query and document, or an embedder's text.
type joints struct {
	before, between, after []int32
	// templated is true if they come from a prompt, and are not just markers.
	templated bool
}

func (l *Language) joints() (j joints, err error) {
	template, templated := l.meta.String(rankingKey)
	if templated && l.Pooling == arch.Rank {
		return l.templateJoints(template)
	}
	if bos, added := l.Tokenizer.BOS(); added {
		j.before = []int32{bos}
	}
	if eos, added := l.Tokenizer.EOS(); added {
		j.after = []int32{eos}
	}
	if l.Pooling == arch.Rank {
		j.between = j.after
		if separator, added := l.Tokenizer.Separator(); added {
			j.between = append(slices.Clone(j.after), separator)
		}
	}
	return j, nil
}

func (l *Language) templateJoints(template string) (joints, error) {
	before, rest, _ := strings.Cut(template, "{query}")
	between, after, found := strings.Cut(rest, "{document}")
	if !found {
		return joints{}, fmt.Errorf(`%s has no {query} followed by {document}: set it with "zq edit"`, rankingKey)
	}
	var parts [3][]int32
	for i, text := range []string{before, between, after} {
		ids, err := l.Tokenizer.Encode(text, true)
		if err != nil {
			return joints{}, err
		}
		parts[i] = ids
	}
	return joints{before: parts[0], between: parts[1], after: parts[2], templated: true}, nil
}

// encodeBetween tokenizes plain texts, each of which lies between two of the joints. A token may
// span a joint's text and the user's, so all between two markers is encoded together.
func (l *Language) encodeBetween(joints [][]int32, texts ...string) ([]int32, error) {
	var ids []int32
	var pending strings.Builder
	flush := func() error {
		more, err := l.Tokenizer.Encode(pending.String(), false)
		ids = append(ids, more...)
		pending.Reset()
		return err
	}
	for i, joint := range joints {
		for _, id := range joint {
			if !l.Tokenizer.IsAdded(id) {
				pending.Write(l.Tokenizer.Piece(id))
				continue
			}
			if err := flush(); err != nil {
				return nil, err
			}
			ids = append(ids, id)
		}
		if i < len(texts) {
			pending.WriteString(texts[i])
		}
	}
	err := flush()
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
		err = fmt.Errorf("the model's markers and prompt take %d of a chunk's %d tokens: use a --ctx of %d or more",
			length-room, length, length-room+leastText)
	}
	return func(index int, text []int32) []int32 {
		if bos, added := l.Tokenizer.BOS(); added && text[0] == bos {
			text = text[1:]
		}
		if l.Pooling != arch.Rank {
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
