package main

import (
	"fmt"
	"strings"

	"github.com/zenlm/zq/internal/corpus"
	"github.com/zenlm/zq/internal/language"
	"github.com/zenlm/zq/internal/reports"
	"github.com/zenlm/zq/internal/source"
)

type tokenizeCommand struct {
	modelFlags
	NoBOS     bool `name:"no-bos" help:"Leave out the BOS token of a model that wants one."`
	NoSpecial bool `help:"Treat the spellings of control tokens as plain text."`
	Pieces    bool `help:"Print each id on a line, with its text."`
}

func (c *tokenizeCommand) Run(in *invocation) error {
	return in.withHeaders(c.model(), func(src *source.Model) error {
		lang, err := language.Load(src.Meta)
		if err != nil {
			return err
		}
		text, err := in.readAll(corpus.Decode)
		if err != nil {
			return err
		}
		encode := lang.Prompt
		if c.NoBOS {
			encode = lang.Tokenizer.Encode
		}
		ids, err := encode(text, !c.NoSpecial)
		if err != nil {
			return err
		}
		return in.report(append([]int32{}, ids...), func() string {
			if !c.Pieces {
				return strings.Trim(fmt.Sprint(ids), "[]") + "\n"
			}
			var lines strings.Builder
			for _, id := range ids {
				lines.WriteString(reports.Printable(fmt.Sprintf("%7d %q", id, lang.Tokenizer.Piece(id))) + "\n")
			}
			return lines.String()
		})
	})
}
