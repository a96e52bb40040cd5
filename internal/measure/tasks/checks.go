package tasks

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"golang.org/x/text/unicode/norm"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// Finding is one check. Its Problem is "" if the model passes.
type Finding struct{ Name, Problem string }

// Inspect makes the checks that need not run the model. One that fails the first cannot be scored.
// base has the keys of its base, or is nil.
func Inspect(m *engine.Model, base *gguf.Metadata) ([]Finding, error) {
	own, err := prompt.Load(m.Source.Meta)
	if err != nil {
		return nil, err
	}
	var other *prompt.Language
	if base != nil {
		other, err = prompt.Load(base)
		if err != nil {
			return nil, err
		}
	}
	prints := m.HeadName() != ""
	findings := []Finding{{"finite tensors", nonFinite(m)}}
	if prints || other != nil {
		findings = append(findings, Finding{"tokenizer", tokenizerProblem(own, other, prints)})
	}
	if !prints {
		return findings, nil
	}
	// This one has only the stop tokens that the file names, which are all that other programs know of.
	stated, err := tokenizer.Load(m.Source.Meta)
	if err != nil {
		return nil, err
	}
	findings = append(findings, Finding{"chat template", templateProblem(own, other)})
	return append(findings, Finding{"stop token", missingStop(own, other, stated)}), nil
}

func nonFinite(m *engine.Model) string {
	problems := make([]string, len(m.Source.Tensors))
	m.Pool().Run(len(problems), func(_, i int) {
		t := m.Source.Tensors[i]
		if arch.ListsExperts(t.Name) {
			return
		}
		var scratch []byte
		values := make([]float32, t.Columns())
		for row := 0; row < t.Rows() && problems[i] == ""; row++ {
			if err := t.Floats(row, 1, values, &scratch); err != nil || !(simd.Magnitude(values) <= math.MaxFloat32) {
				problems[i] = fmt.Sprintf("row %d of tensor %q has a NaN or an infinity", row, t.Name)
			}
		}
	})
	mmap.Release() // or all the files of an evaluation would end up resident
	return cmp.Or(problems...)
}

// tokenizerProblem checks text both ways. base may be nil.
func tokenizerProblem(own, base *prompt.Language, prints bool) string {
	if prints {
		if err := own.Tokenizer.CheckPrinting(); err != nil {
			return fmt.Sprintf("%v: convert the checkpoint again", err)
		}
	}
	if base == nil {
		return ""
	}
	for _, text := range tokenizer.HardTexts {
		// Most files from llama.cpp's converter lack the key for NFC, and are none the worse for ordinary text.
		text = norm.NFC.String(text)
		got, gotErr := own.Prompt(text, true)
		want, wantErr := base.Prompt(text, true)
		if !slices.Equal(got, want) || (gotErr == nil) != (wantErr == nil) {
			return fmt.Sprintf("it tokenizes %q otherwise than its base", text)
		}
		if a, b := own.Tokenizer.Decode(got), base.Tokenizer.Decode(want); a != b {
			return fmt.Sprintf("it decodes to %q where its base decodes to %q", a, b)
		}
	}
	return ""
}

// chats reports whether a model has a chat template that works.
func chats(l *prompt.Language) bool {
	template, _ := l.Template()
	_, _, err := l.TurnEnd()
	return template != nil && err == nil
}

func templateProblem(own, base *prompt.Language) string {
	if _, _, err := own.TurnEnd(); err != nil {
		return err.Error()
	}
	if base != nil && chats(base) && !chats(own) {
		return "it has no chat template, and its base has one"
	}
	return ""
}

func missingStop(own, base *prompt.Language, stated *tokenizer.Tokenizer) string {
	if marker, found, _ := own.TurnEnd(); found && !stated.IsStop(marker) {
		return fmt.Sprintf("its chat template ends an answer with %q, which is no stop token in llama.cpp: "+
			"convert the checkpoint again, or use zq edit --set tokenizer.ggml.eot_token_id=%d",
			stated.Piece(marker), marker)
	}
	stops := 0
	for id := range int32(stated.Size()) {
		if stated.IsStop(id) {
			stops++
		} else if base != nil && base.Tokenizer.IsStop(id) {
			return fmt.Sprintf("it does not stop at %q, as its base does", stated.Piece(id))
		}
	}
	if stops == 0 {
		return "it has no stop token"
	}
	return ""
}

// stopTokens is how long an answer to a short question may be.
const stopTokens = 200

// Stops checks that the model ends at least one of a few short answers. One without a chat
// template only continues text, so there is nothing to check.
func (r *Runner) Stops(ctx context.Context) ([]Finding, error) {
	if !chats(r.language) {
		return nil, nil
	}
	questions := []string{"Hello!", "What is the capital of France? Answer in one word.", "Is ice cold? Say yes or no."}
	for _, question := range questions {
		request := chat.Request{Messages: []chat.Message{{Role: "user", Content: question}}}
		if _, stopped, err := r.reply(ctx, request, stopTokens); stopped || err != nil {
			return []Finding{{Name: "stops"}}, err
		}
	}
	return []Finding{{"stops", fmt.Sprintf("it ends none of three short answers within %d tokens", stopTokens)}}, nil
}
