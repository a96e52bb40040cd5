package parse

import (
	"fmt"
	"slices"
	"strings"
)

// replay is a history with a stand-in for the arguments of each call that is remembered, and the sampled text to put
// in its place. Clients send calls back in another order and spacing, and a prompt made of that would part from the
// KV cache there.
type replay struct {
	messages []Message
	swaps    *strings.Replacer
}

// recall returns the history with remembered arguments in their sampled order, and its replay. That is nil if no call
// is remembered, or if the template writes the arguments one by one.
func (j *rendering) recall() ([]Message, *replay) {
	if j.Recall == nil {
		return j.Messages, nil
	}
	var swaps []string
	ordered, marked := slices.Clone(j.Messages), slices.Clone(j.Messages)
	for i, m := range j.Messages {
		ordered[i].Calls, marked[i].Calls = slices.Clone(m.Calls), slices.Clone(m.Calls)
		for k, call := range m.Calls {
			sampled, ok := j.Recall(call)
			if !ok || j.template.Tokenizer().FindControl(sampled.Text+sampled.Arguments) != nil {
				continue
			}
			standIn := fmt.Sprintf(`{"%s": %d}`, j.mark, len(swaps))
			ordered[i].Calls[k].Arguments, marked[i].Calls[k].Arguments = sampled.Arguments, standIn
			if sampled.Text != "" {
				for _, key := range []string{"arguments", "parameters"} {
					rendered := fmt.Sprintf(`{"name": %s, "%s": %s}`, quoted(call.Name), key, standIn)
					swaps = append(swaps, rendered, sampled.Text)
				}
			}
			swaps = append(swaps, standIn, sampled.Arguments)
		}
	}
	if swaps == nil || j.calls.keyed != nil {
		return ordered, nil
	}
	return ordered, &replay{marked, strings.NewReplacer(swaps...)}
}
