package grammar_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/decode/grammar"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// workloads are ordinary constraints, each with an answer.
var workloads = []struct {
	name   string
	start  part
	answer string
}{
	{"any_object", schema(`{"type": "object"}`),
		`{"port": "Brest, Finistère", "tides": [{"at": "06:12", "metres": 6.85}, {"at": "18:31", "high": true}]}`},
	{"record", schema(`{"type": "object", "required": ["name", "email", "born", "tags", "note"], "properties": {
		"name": {"type": "string", "maxLength": 40}, "email": {"format": "email"}, "born": {"format": "date"},
		"tags": {"type": "array", "uniqueItems": true, "items": {"type": "string"}},
		"score": {"type": "number", "minimum": 0, "maximum": 100, "multipleOf": 0.5}, "note": {"type": "string"}}}`),
		`{"name": "Ada Lovelace", "email": "ada@example.org", "born": "1815-12-10", "tags": ["notes", "engines"], ` +
			`"score": 99.5, "note": "She wrote the first published program, and called it \"Note G\"."}`},
	{"regexp", pattern(`[A-Z][a-z]+( [a-z]+){3,20}\. \d{4}-\d\d`), "The tide is high at noon in the port. 2024-07"},
	{"gbnf", gbnf("root ::= line+\nline ::= name \" = \" sum \"\\n\"\nsum ::= value (\" \" [-+*/] \" \" value)*\n" +
		"value ::= name | [0-9]+ | \"(\" sum \")\"\nname ::= [a-z_]+"),
		"height = (range * 12) + mean_level\ndepth = height - (keel + (2 * margin))\n"},
	{"reasoning", func(b *grammar.Builder) grammar.Place {
		return b.Until("</think>", b.Choice(texts{"yes", "no"}, grammar.End))
	}, "The moon is full, so the sea is high, and 1 < 2.\n</think>yes"},
}

// manyWays is a pattern whose automaton has a state for each set of places where a letter was last seen.
func manyWays(letters string, window int) string {
	var ways []string
	for _, letter := range letters {
		ways = append(ways, fmt.Sprintf(".*%c.{0,%d}", letter, window))
	}
	return "(" + strings.Join(ways, "|") + ")!"
}

// costly are the worst constraints that are known.
var costly = map[string]part{
	"letters":   pattern(manyWays("etaoinshrdlucmfwypvb", 30)),
	"exact":     pattern(strings.ReplaceAll(manyWays("etaoinshrdlucmfwypvb", 30), "0,", "")),
	"lookahead": pattern(`(?=.*a.{20}$)(?=.*e.{19}$)(?=.*t.{18}$)(?!.*o.{17}$).*`),
	"ambiguous": gbnf(`root ::= . root root | [a-m] root "x" | [g-z] root "y" root | ""`),
}

func TestAMaskHasExactlyTheTokensThatAreAccepted(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, w := range workloads {
		// Any stretch of the answer is a token, whole characters or not, and so is one with a stray byte in it.
		pieces := texts{""}
		for range 400 {
			at := random.IntN(len(w.answer))
			piece := []byte(w.answer[at:min(len(w.answer), at+1+random.IntN(30))])
			pieces = append(pieces, string(piece))
			piece[random.IntN(len(piece))] = "a \"\\\n1,\xc3"[random.IntN(8)]
			pieces = append(pieces, string(piece))
		}
		g, err := buildFor(grammar.NewVocabulary(pieces, nil), w.start)
		testenv.Must(t, err)
		m := g.Start()
		for at := range len(w.answer) {
			mask, err := m.Mask(t.Context())
			testenv.Must(t, err)
			for id, piece := range pieces {
				if mask.Allows(int32(id)) != (piece != "" && m.Allows(piece)) {
					t.Fatalf("%s: after %q the mask is wrong about %q", w.name, w.answer[:at], piece)
				}
			}
			m.Take(w.answer[at : at+1])
		}
		if !m.Complete() {
			t.Errorf("%s refuses its answer", w.name)
		}
	}
}

// wordVocabulary has random words, whose prefixes lead a costly constraint through many states.
func wordVocabulary(size int) *grammar.Vocabulary {
	random, pieces := rand.New(rand.NewPCG(1, 1)), make(texts, size)
	for id := range pieces {
		for range 1 + random.IntN(10) {
			pieces[id] += string(rune('a' + random.IntN(26)))
		}
	}
	return grammar.NewVocabulary(pieces, nil)
}

func TestACostlyMaskEndsWithItsBudget(t *testing.T) {
	g, err := buildFor(wordVocabulary(30_000), costly["exact"])
	testenv.Must(t, err)
	m := g.Start()
	if _, err := m.Mask(t.Context()); !errors.Is(err, grammar.ErrTooComplex) {
		t.Fatalf("got %v", err)
	}
	if !m.Allows("tide") {
		t.Error("the matcher is of no use afterwards")
	}
}

// fuse is a context that is cancelled after it has been looked at some times.
type fuse struct {
	context.Context
	looks int
}

func (f *fuse) Err() error {
	f.looks--
	if f.looks < 0 {
		return context.Canceled
	}
	return nil
}

func TestWorkIsCancelledInItsMidst(t *testing.T) {
	g, err := buildFor(wordVocabulary(30_000), costly["exact"])
	testenv.Must(t, err)
	if _, err := g.Start().Mask(&fuse{t.Context(), 3}); !errors.Is(err, context.Canceled) {
		t.Errorf("a mask ends with %v", err)
	}
	b := grammar.NewBuilder(&fuse{t.Context(), 1}, nil)
	if _, err := b.Build(workloads[1].start(b)); !errors.Is(err, context.Canceled) {
		t.Errorf("a build ends with %v", err)
	}
}

// qwen returns Qwen 2's vocabulary of 151,936 tokens.
func qwen(b *testing.B) (*tokenizer.Tokenizer, *grammar.Vocabulary) {
	file, err := gguf.Open(llamaSource(b, "models/ggml-vocab-qwen2.gguf"))
	testenv.Must(b, err)
	b.Cleanup(func() { _ = file.Close() })
	t, err := tokenizer.Load(file.Metadata())
	testenv.Must(b, err)
	pieces := make(texts, t.Size())
	for id := range int32(len(pieces)) {
		if !t.IsControl(id) {
			pieces[id] = string(t.Piece(id))
		}
	}
	return t, grammar.NewVocabulary(pieces, nil)
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// BenchmarkMask takes a mask before each token of an answer. Each answer has a new grammar, as a request does.
func BenchmarkMask(b *testing.B) {
	t, vocabulary := qwen(b)
	for _, w := range workloads {
		b.Run(w.name, func(b *testing.B) {
			tokens, err := t.Encode(w.answer, false)
			testenv.Must(b, err)
			var builds, masks []time.Duration
			for b.Loop() {
				began := time.Now()
				g, err := buildFor(vocabulary, w.start)
				testenv.Must(b, err)
				builds = append(builds, time.Since(began))
				m := g.Start()
				for _, token := range tokens {
					began = time.Now()
					mask, err := m.Mask(b.Context())
					masks = append(masks, time.Since(began))
					testenv.Must(b, err)
					if ok, _ := m.Accept(b.Context(), token); !ok || !mask.Allows(token) {
						b.Fatalf("%q is refused", t.Piece(token))
					}
				}
			}
			slices.Sort(builds)
			slices.Sort(masks)
			b.ReportMetric(milliseconds(builds[len(builds)/2]), "build-ms")
			b.ReportMetric(milliseconds(masks[len(masks)/2]), "median-ms")
			b.ReportMetric(milliseconds(masks[len(masks)*95/100]), "p95-ms")
		})
	}
}

// BenchmarkCostlyMask takes the first mask of each costly constraint, or fails to within the budget.
func BenchmarkCostlyMask(b *testing.B) {
	_, vocabulary := qwen(b)
	for name, start := range costly {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			refused := 0.0
			for b.Loop() {
				g, err := buildFor(vocabulary, start)
				if err == nil {
					_, err = g.Start().Mask(b.Context())
				}
				if errors.Is(err, grammar.ErrTooComplex) {
					refused = 1
				} else {
					testenv.Must(b, err)
				}
			}
			b.ReportMetric(refused, "refused")
		})
	}
}
