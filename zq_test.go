package zq_test

import (
	"context"
	"errors"
	"iter"
	"math"
	"path/filepath"
	"sync"
	"testing"

	"github.com/zenlm/zq"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func open(t *testing.T, name string, o zq.Options) *zq.Model {
	m, err := zq.Open(t.Context(), name, o)
	testenv.Must(t, err)
	t.Cleanup(func() { testenv.Must(t, m.Close()) })
	return m
}

// scripted counts when a chat's prompt ends, and goes on from an x.
func scripted(t *testing.T) *zq.Model {
	const template = "{% for m in messages %}{{ m.content }}{% endfor %}>"
	model := testmodel.Scripted(t, template, []string{">", "one", " two", " three"}, []string{"x", "why", "zed"})
	return open(t, model, zq.Options{})
}

func join(pieces iter.Seq2[string, error]) (text string, err error) {
	for piece, pieceErr := range pieces {
		text, err = text+piece, pieceErr
	}
	return text, err
}

func TestAnswers(t *testing.T) {
	m, ctx := scripted(t), t.Context()
	for want, pieces := range map[string]iter.Seq2[string, error]{
		"one two three": m.Generate(ctx, "x", zq.GenerateOptions{}),
		"whyzed":        m.Generate(ctx, "x", zq.GenerateOptions{Raw: true}),
		"one tw":        m.Generate(ctx, "x", zq.GenerateOptions{Stop: []string{"", "o th"}}),
		"one two": m.Chat(ctx, []zq.Message{{Role: "system", Content: "a"}, {Role: "user", Content: "b"}},
			zq.GenerateOptions{MaxTokens: 2}),
	} {
		if got, err := join(pieces); got != want || err != nil {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
	}
}

func TestCallsMayNestAndOverlap(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{}), zq.Options{})
	generate := func(prompt string) iter.Seq2[string, error] {
		return m.Generate(t.Context(), prompt, zq.GenerateOptions{MaxTokens: 8, Temperature: 1, Seed: new(uint64(3))})
	}
	outer, _ := join(generate("a"))
	inner, _ := join(generate("bc"))
	var all sync.WaitGroup
	for range 3 {
		all.Go(func() {
			text := ""
			for piece, outerErr := range generate("a") {
				if got, err := join(generate("bc")); got != inner || outerErr != nil {
					t.Errorf("within another answer: %q and %v, but %q alone", got, err, inner)
				}
				text += piece
			}
			if text != outer || text == "" {
				t.Errorf("around other answers: %q, but %q alone", text, outer)
			}
		})
	}
	all.Wait()
}

func TestAnAnswerEndsEarly(t *testing.T) {
	m := scripted(t)
	for _, err := range m.Generate(t.Context(), "a", zq.GenerateOptions{}) {
		testenv.Must(t, err)
		break
	}
	cancelled, cancel := context.WithCancel(t.Context())
	defer cancel()
	for _, c := range []struct {
		ctx  context.Context
		end  func()
		want error
	}{{cancelled, cancel, context.Canceled}, {t.Context(), func() { _ = m.Close() }, zq.ErrClosed}} {
		var errs []error
		for _, err := range m.Generate(c.ctx, "a", zq.GenerateOptions{}) {
			errs = append(errs, err)
			c.end()
		}
		if len(errs) != 2 || errs[0] != nil || !errors.Is(errs[1], c.want) {
			t.Errorf("got %v, want a piece and then %v", errs, c.want)
		}
	}
}

func TestEmbed(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{Architecture: "bert"}), zq.Options{})
	first, err := m.Embed(t.Context(), "a b")
	testenv.Must(t, err)
	second, err := m.Embed(t.Context(), "c")
	testenv.Must(t, err)
	var square, cosine float64
	for i, v := range first {
		square, cosine = square+float64(v*v), cosine+float64(v*second[i])
	}
	if len(first) != 64 || math.Abs(square-1) > 1e-5 || cosine > 0.9999 {
		t.Errorf("%d values, of squared length %g, and a cosine of %g with another text", len(first), square, cosine)
	}
	_, err = join(m.Generate(t.Context(), "a", zq.GenerateOptions{}))
	testenv.WantError(t, err, "generates none")
}

func TestQuantizationIsKept(t *testing.T) {
	cache := t.TempDir()
	options := zq.Options{Settings: job.Settings{Hub: job.Hub{CacheDir: cache}}, Quantization: "q8_0"}
	open(t, testmodel.Write(t, testmodel.Options{}), options)
	if kept, _ := filepath.Glob(filepath.Join(cache, "*", "*-Q8_0.gguf")); len(kept) != 1 {
		t.Errorf("kept %v", kept)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	m, ctx := scripted(t), t.Context()
	for want, pieces := range map[string]iter.Seq2[string, error]{
		"at least one message": m.Chat(ctx, nil, zq.GenerateOptions{}),
		`"robot"`:              m.Chat(ctx, []zq.Message{{Role: "robot"}}, zq.GenerateOptions{}),
		"negative":             m.Generate(ctx, "a", zq.GenerateOptions{MaxTokens: -1}),
		"temperature":          m.Generate(ctx, "a", zq.GenerateOptions{Temperature: math.NaN()}),
	} {
		_, err := join(pieces)
		testenv.WantError(t, err, want)
	}
	_, err := m.Embed(ctx, "a")
	testenv.WantError(t, err, "not an embedding model")
	_, err = zq.Open(ctx, "absent.gguf", zq.Options{Quantization: "Q9"})
	testenv.WantError(t, err, "Q9")
}
