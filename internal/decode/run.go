package decode

import (
	"context"
	"slices"
)

// Session gives the logits of the token after a sequence. They stay valid until its next call.
type Session interface {
	Next(ctx context.Context, sequence []int32) ([]float32, error)
}

// Run decodes the plan's first answer on a session. It gives each event to emit as it comes, unless that is nil,
// and stops at emit's first error.
func (p *Plan) Run(ctx context.Context, session Session, emit func(Event) error) (Answer, error) {
	var whole Joiner
	give := func(events []Event) error {
		for _, e := range events {
			whole.Add(e)
			if emit == nil {
				continue
			}
			if err := emit(e); err != nil {
				return err
			}
		}
		return nil
	}
	s := p.Start(0)
	history := slices.Clone(s.Prompt)
	for position := 1; s.Scores() && position < len(history); position++ {
		logits, err := session.Next(ctx, history[:position])
		if err != nil {
			return Answer{}, err
		}
		s.Score(position, logits)
	}
	for {
		logits, err := session.Next(ctx, history)
		if err != nil {
			return Answer{}, err
		}
		token, events, more, err := s.Next(ctx, logits, history)
		if err != nil {
			return Answer{}, err
		}
		if !more {
			events = append(events, s.End()...)
		}
		err = give(events)
		if err != nil || !more {
			return whole.Answer(), err
		}
		history = append(history, token)
	}
}
