package main

import (
	"context"
	"io"
	"os"
	"slices"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/job"
)

// sweptPositions is how many of a prompt's last have their logits shown.
const sweptPositions = 6

func pixels(path string) error {
	file, err := picture.ReadFile(path)
	if err != nil {
		return err
	}
	p, err := file.Decode()
	if err != nil {
		return err
	}
	return write(slices.Concat(p.Planes[:]...))
}

func see(ctx context.Context, path string, images []string) error {
	question, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	m, err := engine.Open(ctx, path, job.Settings{})
	if err != nil {
		return err
	}
	defer m.Close()
	request := decode.Request{Messages: []decode.Message{{Role: "user"}}}
	for i, name := range images {
		file, err := picture.ReadFile(name)
		if err != nil {
			return err
		}
		request.Images = append(request.Images, file)
		request.Messages[0].Content += chat.ImageMark(i)
	}
	request.Messages[0].Content += string(question)
	decoder, err := decode.New(m.Source.Meta, m.Spec.Vocabulary, decode.Sampling{})
	if err != nil {
		return err
	}
	decoder.See = m.See
	tokens, _, err := decoder.Render(ctx, request, m.Spec.Context)
	if err != nil {
		return err
	}
	states, err := m.Sweep(ctx, [][]int32{tokens}, engine.SweepOptions{From: len(tokens) - sweptPositions})
	if err != nil {
		return err
	}
	logits := make([]float32, sweptPositions*m.Spec.Vocabulary)
	if err := m.Logits(states[0], logits); err != nil {
		return err
	}
	for _, values := range []any{int32(len(tokens)), tokens, logits} {
		if err := write(values); err != nil {
			return err
		}
	}
	return session(ctx, m, tokens, len(tokens)-sweptPositions+1)
}
