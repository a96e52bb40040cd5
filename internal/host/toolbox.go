package host

import (
	"context"
	"slices"
	"time"
)

// Toolbox is the tools that the host runs itself.
type Toolbox struct {
	Tools []Tool
	// Run returns a call's result, or what went wrong, for the model to read.
	Run func(ctx context.Context, call Call) string
	// Rounds is the most times in one request that the model is run again on results.
	Rounds int
}

// generateWithTools hides the toolbox's calls and their results from the client.
func (h *Host) generateWithTools(ctx context.Context, r Request) (*Stream, error) {
	box, own := h.options.Toolbox, map[string]bool{}
	r.Messages, r.Tools = slices.Clip(r.Messages), slices.Clip(r.Tools)
	for _, tool := range box.Tools {
		if !slices.ContainsFunc(r.Tools, func(other Tool) bool { return other.Name == tool.Name }) {
			r.Tools, own[tool.Name] = append(r.Tools, tool), true
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	inner, err := h.generate(ctx, r)
	if err != nil {
		cancel()
		return nil, err
	}
	outer := h.newStream(inner.Model, 1, cancel, func() {})
	outer.PromptTokens = inner.PromptTokens
	go func() {
		var usage Usage
		var err error
		for round := 0; err == nil; round++ {
			var whole Answer
			whole, err = relay(inner, outer, own)
			usage.add(inner.Usage())
			inner.Close()
			if err != nil {
				break
			}
			again := whole.Finish == Called && !slices.ContainsFunc(whole.Calls, func(c Call) bool { return !own[c.Name] })
			if r.MaxTokens > 0 {
				r.MaxTokens -= inner.Usage().Output
				if again && r.MaxTokens <= 0 {
					round = box.Rounds
				}
			}
			if again && round >= box.Rounds {
				again, whole.Finish = false, Cut
			}
			if !again {
				outer.push(Event{Finish: whole.Finish, Stop: whole.Stop})
				break
			}
			r.Messages = append(r.Messages, whole.Message)
			for _, call := range whole.Calls {
				r.Messages = append(r.Messages, Message{Role: "tool", CallID: call.ID, Name: call.Name, Content: box.Run(ctx, call)})
			}
			inner, err = h.generate(ctx, r)
		}
		outer.end(usage, err)
	}()
	return outer, nil
}

// relay passes on all of an answer but its end, and its calls of the host's own tools.
func relay(inner, outer *Stream, own map[string]bool) (whole Answer, err error) {
	calls := 0
	for e, err := range inner.Events(time.Hour) {
		if err != nil {
			return whole, err
		}
		if whole.Add(e); e.Finish != "" || e.Call != nil && own[e.Call.Name] {
			continue
		}
		if e.Call != nil {
			e.CallIndex, calls = calls, calls+1
		}
		outer.push(e)
	}
	return whole, nil
}
