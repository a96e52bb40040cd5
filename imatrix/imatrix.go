// Package imatrix computes and merges importance matrices, in the two file formats
// that llama.cpp reads.
package imatrix

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/quant/calibrate"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// Options says what to compute. Give either Model or Merge.
type Options struct {
	job.Settings
	// Model is a GGUF file, a checkpoint folder or a hub id.
	Model string
	// Text is a file or folder of plain text or rows; "" means the built-in calibration text.
	Text string
	// NoSpecial keeps the spellings of control tokens in Text as text, as llama-imatrix does by default.
	NoSpecial bool
	// Context is the length of a chunk; 0 means 512, or the model's if that is less.
	Context int
	// Chunks is the most chunks to read, over all shards; 0 means all.
	Chunks int
	// Shard, from 1 to Shards, takes one of that many runs of chunks, so that machines
	// can share the work. Both are 0 for the whole.
	Shard, Shards int

	// Merge lists importance matrix files to add up, in order.
	Merge []string

	Output string
	// Format is "gguf" or "dat"; "" means dat if Output ends in .dat, and else gguf.
	Format string
	// NoTokens leaves the calibration tokens out of a GGUF. They can be turned back into the text.
	NoTokens bool
}

// Result describes the file written.
type Result struct {
	Output   string   `json:"output"`
	Format   string   `json:"format"`
	Datasets []string `json:"datasets"`
	Entries  int      `json:"entries"`
	Chunks   int      `json:"chunks"`
	// Context is 0 if only .dat files, which do not record it, were merged.
	Context      int `json:"ctx"`
	StoredTokens int `json:"stored_tokens"`
}

// Run writes an importance matrix. An older file is replaced only once the new one is whole.
func Run(ctx context.Context, o Options) (Result, error) {
	if o.Format == "" && strings.EqualFold(filepath.Ext(o.Output), ".dat") {
		o.Format = "dat"
	}
	format, err := usageerr.Choice("--format", o.Format, "gguf", "dat")
	err = cmp.Or(err, o.validate())
	if err != nil {
		return Result{}, err
	}
	inputs := slices.Concat([]string{o.Model}, corpus.Inputs(o.Text), o.Merge)
	ctx, err = outputs.Declare(ctx, inputs, outputs.Main(o.Output)...)
	if err != nil {
		return Result{}, err
	}
	o.NoTokens = o.NoTokens || format == "dat"

	produce := compute
	if len(o.Merge) > 0 {
		produce = merge
	}
	m, err := produce(ctx, o)
	if err != nil {
		return Result{}, err
	}
	write := m.WriteGGUF
	if format == "dat" {
		write = m.WriteDat
	}
	if err := write(o.Output); err != nil {
		return Result{}, err
	}
	if note := imatrixfile.Scarcity(m.Entries); note != "" && !m.Legacy {
		o.Progress.Warnf("%s", note)
	}
	if len(m.Tokens) > 0 {
		o.Progress.Notef("%s stores its %d calibration tokens, from which the text can be read back; "+
			"--no-tokens leaves them out", o.Output, len(m.Tokens))
	}
	return Result{
		Output: o.Output, Format: format, Datasets: append([]string{}, m.Datasets...),
		Entries: len(m.Entries), Chunks: m.Chunks, Context: m.ChunkSize, StoredTokens: len(m.Tokens),
	}, nil
}

func (o Options) validate() error {
	switch {
	case o.Output == "":
		return usageerr.Errorf("there is no output: give -o FILE")
	case len(o.Merge) > 0 && (o.Model != "" || o.Text != "" || o.Context != 0 || o.Chunks != 0 || o.Shards != 0):
		return usageerr.Errorf("--merge only adds up files: leave out the model, -f, --ctx, --chunks and --shard")
	case len(o.Merge) > 0 && o.NoSpecial:
		return usageerr.Errorf("--merge reads no text: leave out --no-special")
	case o.Shards > calibrate.MaxShards:
		return usageerr.Errorf("--shard %d/%d is past the limit of %d shards", o.Shard, o.Shards, calibrate.MaxShards)
	case (o.Shard != 0 || o.Shards != 0) && (o.Shard < 1 || o.Shard > o.Shards):
		return usageerr.Errorf("--shard %d/%d does not exist: use I/N with I from 1 to N", o.Shard, o.Shards)
	}
	return cmp.Or(usageerr.NotNegative("--ctx", o.Context), usageerr.NotNegative("--chunks", o.Chunks),
		corpus.Check(o.Text))
}

func compute(ctx context.Context, o Options) (*imatrixfile.Matrix, error) {
	m, err := engine.Open(ctx, o.Model, o.Settings)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	if _, err := outputs.Declare(ctx, m.Source.Inputs()); err != nil {
		return nil, err
	}
	identity, err := shardIdentity(ctx, m, o)
	if err != nil {
		return nil, err
	}
	text := corpus.Calibration()
	if o.Text != "" {
		text = corpus.File(o.Text)
	}
	if o.NoSpecial {
		text = text.Literal()
	}
	matrix, err := calibrate.Run(ctx, m, calibrate.Options{
		Text: text, Context: o.Context, MaxChunks: o.Chunks, Shard: o.Shard - 1, Shards: o.Shards,
		KeepTokens: !o.NoTokens, Progress: o.Progress,
	})
	if err != nil {
		return nil, err
	}
	matrix.Identity = identity.OfShard(o.Context, o.Chunks, o.Shard, o.Shards)
	return matrix, identity.Unchanged()
}

// shardIdentity returns nil for a run that can be no part of a release, as with a text that can be read only once.
func shardIdentity(ctx context.Context, m *engine.Model, o Options) (*calibrate.Identity, error) {
	if o.Shards == 0 || o.NoSpecial {
		return nil, nil
	}
	identity, err := calibrate.Identify(ctx, m.Source, o.Text, o.Settings)
	if errors.Is(err, corpus.ErrNotOrdinary) {
		return nil, nil
	}
	return identity, err
}

func merge(ctx context.Context, o Options) (*imatrixfile.Matrix, error) {
	var parts []*imatrixfile.Matrix
	for i, path := range o.Merge {
		isSame := func(earlier string) bool { return filepath.Clean(earlier) == filepath.Clean(path) }
		if slices.ContainsFunc(o.Merge[:i], isSame) {
			o.Progress.Warnf("%s is named more than once, and counts each time", path)
		}
		part, err := imatrixfile.Read(path)
		err = cmp.Or(err, ctx.Err())
		if err != nil {
			return nil, err
		}
		if o.NoTokens {
			part.Tokens, part.Vocabulary = nil, ""
		}
		parts = append(parts, part)
	}
	return imatrixfile.Merge(parts, o.Progress)
}
