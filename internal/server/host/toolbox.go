package host

import (
	"context"
	"slices"
	"time"

	"github.com/zenlm/zq/internal/decode"
)

// Toolbox is the tools that the host runs itself.
type Toolbox struct {
	Tools []decode.Tool
	// Run returns a call's result, or what went wrong, for the model to read.
	Run func(ctx context.Context, call decode.Call) string
	// Rounds is the most times in one request that the model is run again on results.
	Rounds int
}

// generateWithTools hides the toolbox's calls and their results from the client.
func (h *Host) generateWithTools(ctx context.Context, r decode.Request) (*Stream, error) {
	box, own := h.options.Toolbox, map[string]bool{}
	r.Messages, r.Tools = slices.Clip(r.Messages), slices.Clip(r.Tools)
	for _, tool := range box.Tools {
		if !slices.ContainsFunc(r.Tools, func(other decode.Tool) bool { return other.Name == tool.Name }) {
			r.Tools = append(r.Tools, tool)
			own[tool.Name] = true
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	inner, err := h.generate(ctx, r)
	if err != nil {
		cancel()
		return nil, err
	}
	outer := h.newStream(inner.Model, 1, cancel, func() {})
	outer.PromptTokens, outer.Prompts, outer.Sampling = inner.PromptTokens, inner.Prompts, inner.Sampling
	outer.load, outer.relays = inner.load, true
	rounds := &toolRounds{host: h, request: r, own: own, outer: outer}
	go func() { outer.end(rounds.run(ctx, inner)) }()
	return outer, nil
}

// toolRounds is a request that goes on for as long as the model calls only the host's own tools.
type toolRounds struct {
	host    *Host
	request decode.Request
	own     map[string]bool
	outer   *Stream
	usage   decode.Usage
}

func (t *toolRounds) run(ctx context.Context, inner *Stream) error {
	box, r := t.host.options.Toolbox, &t.request
	for round := 0; ; round++ {
		whole, err := t.relay(inner)
		if err != nil {
			return err
		}
		callsClient := slices.ContainsFunc(whole.Calls, func(c decode.Call) bool { return !t.own[c.Name] })
		again := whole.Finish == decode.Called && !callsClient
		isSpent := round >= box.Rounds || r.MaxTokens > 0 && whole.Usage.Output >= r.MaxTokens
		if again && isSpent {
			again, whole.Finish = false, decode.Cut
		}
		if !again {
			end := decode.Event{Finish: whole.Finish, Stop: whole.Stop, Full: whole.Full, Usage: new(t.usage)}
			t.outer.push(0, t.usage, end)
			return nil
		}
		r.MaxTokens, r.MinTokens = max(0, r.MaxTokens-whole.Usage.Output), max(0, r.MinTokens-whole.Usage.Output)
		if r.Prefill { // The answer has finished the last message.
			last := r.Messages[len(r.Messages)-1]
			whole.Content, whole.Reasoning = last.Content+whole.Content, last.Reasoning+whole.Reasoning
			r.Messages, r.Prefill = slices.Clip(r.Messages[:len(r.Messages)-1]), false
		}
		r.Messages = append(r.Messages, whole.Message)
		for _, call := range whole.Calls {
			result := box.Run(ctx, call)
			message := decode.Message{Role: "tool", CallID: call.ID, Name: call.Name, Content: result}
			r.Messages = append(r.Messages, message)
		}
		inner, err = t.host.generate(ctx, *r)
		if err != nil {
			return err
		}
	}
}

// relay passes on all of an answer but its end, and its calls of the host's own tools. It closes the stream.
func (t *toolRounds) relay(inner *Stream) (decode.Answer, error) {
	defer func() {
		inner.Close()
		u := inner.Usage()
		t.usage.Add(u)
		t.usage.PromptTime += u.PromptTime
		t.usage.OutputTime += u.OutputTime
		t.outer.push(0, t.usage)
	}()
	var joiner decode.Joiner
	calls, hidden := 0, false
	for e, err := range inner.Events(time.Hour) {
		if err != nil {
			return decode.Answer{}, err
		}
		joiner.Add(e)
		if e.Opened != nil {
			hidden = t.own[e.Opened.Name]
		}
		ofCall := e.Opened != nil || e.Arguments != "" || e.Call != nil
		if e.Finish != "" || ofCall && hidden {
			continue
		}
		e.CallIndex = calls
		if e.Call != nil {
			calls++
		}
		t.outer.push(0, t.usage, e)
	}
	return joiner.Answer(), nil
}
