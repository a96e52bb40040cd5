package selftext

import (
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// requests are model-written. Each is followed by a few words of the seed text, which set the topic and the language.
var requests = []string{
	"Explain in depth what this passage is about, for a curious beginner:",
	"Write an encyclopedia entry, with names, places and dates, on something related to this:",
	"Write a short story with dialogue that starts from these words:",
	"Write a well-commented program, in a language of your choice, that has to do with this:",
	"Make up a hard mathematics problem inspired by this, and solve it step by step:",
	"List the arguments for and against, and then give your own view:",
	"Draft a professional email, and then a casual message, about this:",
	"Answer in the language of this text, and say what may have come before it:",
	"Escribe en español un artículo sobre un tema relacionado con esto:",
	"Écris en français une lettre qui parle de ceci :",
	"Erkläre auf Deutsch, worum es hier geht:",
	"请用中文详细介绍与下面内容有关的知识：",
	"Describe this as a JSON object, then as a table, and then as a SQL schema:",
	"I am stuck with something like this. What could be wrong, and how do I find out?",
	"Give me practical advice, as numbered steps, on a matter that this reminds you of:",
	"Write five quiz questions on history, science or geography, with answers. Begin from this:",
}

// A chat's topic has topicTokens of the seed text. Plain text starts from so few that it soon goes its own way.
const (
	topicTokens = 20
	plainTokens = 3
)

// openings begin the pieces of a chunk: a request in the chat template, or a few words to go on from.
type openings struct {
	words    *tokenizer.Tokenizer
	template *chat.Template // or nil
	seeds    [][]int32
}

func newOpenings(lang *prompt.Language, seeds [][]int32) *openings {
	template, _ := lang.Template() // reading the seed text has warned of a broken one
	return &openings{lang.Tokenizer, template, seeds}
}

// opener makes those of one chunk.
type opener struct {
	*openings
	random *rand.Rand
	chats  bool
}

// forChunk makes every second chunk a chat.
func (o *openings) forChunk(number int) *opener {
	return &opener{o, rand.New(rand.NewPCG(2, uint64(number))), o.template != nil && number%2 == 1}
}

// next appends an opening.
func (o *opener) next(tokens []int32) []int32 {
	if o.chats {
		content := requests[o.random.IntN(len(requests))] + "\n\n" + strings.TrimSpace(o.excerpt(topicTokens))
		ids, err := o.template.Tokens(chat.Request{
			Messages:            []chat.Message{{Role: "user", Content: content}},
			AddGenerationPrompt: true, PlainContent: true, Now: corpus.PromptDate,
		})
		if err == nil && len(ids) > 0 && len(ids) <= len(o.seeds[0])/2 { // a long system prompt leaves no room
			return append(tokens, ids...)
		}
		o.chats = false
	}
	if bos, added := o.words.BOS(); added {
		tokens = append(tokens, bos)
	}
	return append(tokens, o.seedRun(plainTokens)...)
}

func (o *opener) seedRun(count int) []int32 {
	seed := o.seeds[o.random.IntN(len(o.seeds))]
	if softtoken.Among(seed) {
		seed = slices.DeleteFunc(slices.Clone(seed), softtoken.Is)
	}
	count = min(count, len(seed))
	return seed[o.random.IntN(len(seed)-count+1):][:count]
}

func (o *opener) excerpt(tokens int) string {
	return strings.Trim(o.words.DecodeText(o.seedRun(tokens)), "\ufffd") // a run may begin or end within a character
}
