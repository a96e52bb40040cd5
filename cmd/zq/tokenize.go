package main

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

type tokenizeCommand struct {
	modelFlags
	NoBOS     bool `name:"no-bos" help:"Leave out the BOS token of a model that wants one."`
	NoSpecial bool `help:"Treat the spellings of control tokens as plain text. With --decode, leave them out."`
	Pieces    bool `help:"Print each id on a line, with its text." xor:"output"`
	Decode    bool `help:"Read ids, and print their text." xor:"output"`
}

func (c *tokenizeCommand) Run(in *invocation) error {
	return in.withHeaders(c.model(), func(src *source.Model) error {
		lang, err := prompt.Load(src.Meta)
		if err != nil {
			return err
		}
		text, err := in.readAll(corpus.Decode)
		if err != nil {
			return err
		}
		if c.Decode {
			return c.decode(in, lang.Tokenizer, text)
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
				lines.WriteString(report.Printable(fmt.Sprintf("%7d %q", id, lang.Tokenizer.Piece(id))) + "\n")
			}
			return lines.String()
		})
	})
}

// decode takes ids as the command prints them, with or without --json.
func (c *tokenizeCommand) decode(in *invocation, t *tokenizer.Tokenizer, input string) error {
	var ids []int32
	for field := range strings.FieldsFuncSeq(input, func(r rune) bool {
		return unicode.IsSpace(r) || strings.ContainsRune("[,]", r)
	}) {
		id, err := strconv.Atoi(field)
		if err != nil || id < 0 || id >= t.Size() {
			return fmt.Errorf("standard input has %.40q, which is no token id: give numbers from 0 to %d",
				field, t.Size()-1)
		}
		if !c.NoSpecial || !t.IsControl(int32(id)) {
			ids = append(ids, int32(id))
		}
	}
	if bos, _ := t.BOS(); c.NoBOS && len(ids) > 0 && ids[0] == bos {
		ids = ids[1:]
	}
	text := t.DecodeText(ids)
	return in.report(text, func() string {
		if isTerminal(in.stdout) {
			return report.PrintableLines(text) + "\n"
		}
		return text
	})
}
