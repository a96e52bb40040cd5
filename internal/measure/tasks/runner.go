package tasks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

// Runner holds one model in memory until Close.
type Runner struct {
	model    *engine.Model
	decoder  *decode.Decoder
	language *prompt.Language
	session  *engine.Session
	progress job.Progress
	logits   []float32
}

// NewRunner loads a model that predicts tokens.
func NewRunner(ctx context.Context, m *engine.Model, progress job.Progress) (r *Runner, err error) {
	r = &Runner{model: m, progress: progress}
	if m.HeadName() == "" {
		return nil, fmt.Errorf("%s embeds or ranks, so it takes no task and calls no tool", m.Source.Name)
	}
	r.decoder, err = decode.New(m.Source.Meta, m.Spec.Vocabulary, decode.Sampling{})
	if err != nil {
		return nil, err
	}
	r.language = r.decoder.Language
	r.session, err = m.NewSession(ctx)
	return r, err
}

// Close frees the weights.
func (r *Runner) Close() {
	r.session.Clear()
	r.model.Unload()
	mmap.Release()
}

// Pick returns the model's choice for each item.
func (r *Runner) Pick(ctx context.Context, t Task) (picks []int, err error) {
	for i, item := range t.Items {
		pick, err := r.pick(ctx, item, t.PerToken)
		if err != nil {
			return nil, fmt.Errorf("item %d: %w", i+1, err)
		}
		picks = append(picks, pick)
		r.progress.Steps("answering with "+r.model.Source.Name, int64(i+1), int64(len(t.Items)))
	}
	return picks, nil
}

func (r *Runner) pick(ctx context.Context, item Item, perToken bool) (int, error) {
	wholes, starts, common := make([][]int32, len(item.Contexts)), make([]int, len(item.Contexts)), math.MaxInt
	for i, text := range item.Contexts {
		before, beforeErr := r.language.Prompt(text, false)
		whole, err := r.language.Prompt(text+item.Endings[i], false)
		err = cmp.Or(beforeErr, err)
		if err == nil && (len(whole) > r.model.Spec.Context || len(whole) < 2) {
			err = fmt.Errorf("it has %d tokens, and the model takes 2 to %d", len(whole), r.model.Spec.Context)
		}
		if err != nil {
			return 0, err
		}
		wholes[i], starts[i] = whole, len(before)
		common = min(common, shared(whole, wholes[0]))
	}
	scores := make([]float64, len(wholes))
	for i, whole := range wholes {
		if perToken {
			starts[i] = common
		}
		start := min(max(starts[i], 1), len(whole)-1)
		sum, err := r.logProbability(ctx, whole, start)
		if err != nil {
			return 0, err
		}
		scores[i] = sum
		if perToken {
			scores[i] /= float64(len(whole) - start)
		}
	}
	if best := slices.Index(scores, slices.Max(scores)); best >= 0 {
		return best, nil
	}
	return 0, fmt.Errorf("the logits of %s are not finite", r.model.Source.Name)
}

func shared(a, b []int32) (count int) {
	for count < min(len(a), len(b)) && a[count] == b[count] {
		count++
	}
	return count
}

// logProbability returns that of the tokens from start on, and computes only what the last text did not share.
func (r *Runner) logProbability(ctx context.Context, tokens []int32, start int) (sum float64, err error) {
	s, width, vocabulary := r.session, r.model.StateWidth(), r.model.Spec.Vocabulary
	s.Expect(len(tokens))
	s.Truncate(shared(s.Tokens(), tokens[:start-1]))
	// The next choice will go on from the same context, to which a recurrent state can return only by a mark.
	if r.model.StateBytes() > 0 && len(s.Tokens()) < start-1 {
		shared := engine.Step{Session: s, Tokens: tokens[len(s.Tokens()) : start-1]}
		if _, err := r.model.Advance(ctx, shared); err != nil {
			return 0, err
		}
		s.Mark()
	}
	step := engine.Step{Session: s, Tokens: tokens[len(s.Tokens()) : len(tokens)-1], Wanted: len(tokens) - start}
	states, err := r.model.Advance(ctx, step)
	if err != nil {
		return 0, err
	}
	padded := make([]float32, (vocabulary+simd.RunWidth-1)/simd.RunWidth*simd.RunWidth)
	runs := simd.Runs{Data: padded, Count: len(padded) / simd.RunWidth, Stride: simd.RunWidth}
	for part := range slices.Chunk(states, 64*width) {
		r.logits = matmul.Grow(r.logits, len(part)/width*vocabulary)
		if err := r.model.Logits(part, r.logits); err != nil {
			return 0, err
		}
		for row := range slices.Chunk(r.logits, vocabulary) {
			for i := copy(padded, row); i < len(padded); i++ {
				padded[i] = float32(math.Inf(-1))
			}
			largest := runs.Maximum()
			sum = sum + float64(row[tokens[start]]-largest) - math.Log(float64(runs.Exponentiate(-largest, 1)))
			start++
		}
	}
	return sum, nil
}

// reply returns the calls in the answer to a chat, of at most limit tokens, and whether that ended by itself. It is
// the answer that a client of the server gets with a temperature of 0 and reasoning turned off.
func (r *Runner) reply(ctx context.Context, row chat.Request, limit int) (calls []parse.Call, stopped bool, err error) {
	asked := parse.RequestOf(row)
	plan, err := r.decoder.Plan(ctx, decode.Request{
		Messages: asked.Messages, Tools: asked.Tools, Variables: asked.Variables, Now: asked.Now,
		Thinking: new(false), Sampling: decode.Sampling{Temperature: new(0.0)}, MaxTokens: limit,
	}, r.model.Spec.Context)
	if errors.Is(err, chat.ErrNoTemplate) {
		return nil, false, fmt.Errorf("%s has no chat template", r.model.Source.Name)
	}
	if err != nil {
		return nil, false, err
	}
	whole, err := plan.Run(ctx, r.session, nil)
	return whole.Calls, whole.Finish != decode.Cut, err
}

// callTokens is the most in an answer that should be a call.
const callTokens = 256

// Calls returns, for each turn at which a conversation calls a tool or ends with the user, what
// the model calls there: text that is equal for equal calls, or "".
func (r *Runner) Calls(ctx context.Context, conversations []chat.Request) (made []string, err error) {
	for row, whole := range conversations {
		for end := 1; end <= len(whole.Messages); end++ {
			if end < len(whole.Messages) && whole.Messages[end].Raw.Get("tool_calls") == nil ||
				end == len(whole.Messages) && whole.Messages[end-1].Role != "user" {
				continue
			}
			request := whole
			request.Messages = whole.Messages[:end]
			calls, _, err := r.reply(ctx, request, callTokens)
			if err != nil {
				return nil, fmt.Errorf("conversation %d: %w", row+1, err)
			}
			var meanings []string
			for _, call := range calls {
				meanings = append(meanings, call.Meaning())
			}
			made = append(made, strings.Join(slices.Sorted(slices.Values(meanings)), ""))
		}
		r.progress.Steps("calling tools with "+r.model.Source.Name, int64(row+1), int64(len(conversations)))
	}
	return made, nil
}
