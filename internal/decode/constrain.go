package decode

import (
	"cmp"
	"context"
	"errors"

	"github.com/zenlm/zq/internal/decode/grammar"
)

func (p *Plan) constrainsContent() bool {
	return p.Schema != nil || p.Grammar != "" || p.Regex != "" || p.Among != nil
}

// content takes what the request's constraint allows.
func (p *Plan) content(b *grammar.Builder, next grammar.Place) grammar.Place {
	switch {
	case p.Schema != nil:
		return b.JSON(p.Schema, next)
	case p.Grammar != "":
		return b.GBNF(p.Grammar, next)
	case p.Regex != "":
		return b.Regexp(p.Regex, next)
	}
	return b.Choice(p.Among, next)
}

// constrain sets the grammar, if there is one.
func (p *Plan) constrain(ctx context.Context) (err error) {
	if !p.MustCall && !p.constrainsContent() {
		return nil
	}
	b := grammar.NewBuilder(ctx, p.vocabulary.forMasks())
	var content func(grammar.Place) grammar.Place
	if p.constrainsContent() {
		content = b.Once(func(next grammar.Place) grammar.Place { return p.content(b, next) })
		if b.Err() != nil {
			return unheld(p.constraintField(), b.Err())
		}
	}
	var g *grammar.Grammar
	switch {
	case p.chat == nil && p.MustCall:
		return invalid("tool_choice", "only a chat can call tools: send messages in place of a prompt")
	case p.chat == nil:
		g, err = b.Build(content(grammar.End))
	case p.MustCall:
		g, err = b.Build(p.chat.Constrain(b, nil))
	default:
		g, err = b.Build(p.chat.Constrain(b, content))
	}
	if err != nil && len(p.Tools) > 0 {
		return unheld("tools", err)
	} else if err != nil {
		return unheld(p.constraintField(), err)
	}
	p.start = g.Start()
	if p.chat == nil || p.MustCall || p.chat.Prefill == "" {
		return nil
	}
	return p.passPrefill(ctx)
}

// passPrefill moves the grammar past the text that the answer continues, so that the whole message is what it holds.
func (p *Plan) passPrefill(ctx context.Context) error {
	field := p.constraintField()
	ok, err := p.start.AcceptText(ctx, p.chat.Prefill)
	if err == nil && !ok {
		return invalid(field, "the assistant's last message begins no text that %s allows: "+
			"change it, or leave it out", field)
	}
	return unheld(field, err)
}

func (p *Plan) constraintField() string {
	if p.MustCall && !p.constrainsContent() {
		return "tools"
	}
	return cmp.Or(p.ConstraintField, "response_format")
}

// unheld blames a field of the request for a grammar's error, unless the request was cancelled.
func unheld(field string, err error) error {
	if err == nil || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return invalid(field, "%s cannot be enforced: %w", field, err)
}
