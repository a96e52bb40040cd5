// Package calibrate runs a model over a text and sums the squares of each
// matrix's inputs: the importance matrix.
package calibrate

import (
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

// Options says what to calibrate on.
type Options struct {
	Text      corpus.Text
	Context   int // 0 is the default
	MaxChunks int // 0 is all
	// Shard, counted from 0, is which of Shards equal runs of chunks to take. Shards
	// of 0 takes all.
	Shard, Shards int
	KeepTokens    bool
	Progress      job.Progress
}

// Run computes the importance matrix.
func Run(ctx context.Context, m *engine.Model, o Options) (*imatrixfile.Matrix, error) {
	lang, err := prompt.Load(m.Source.Meta)
	if err != nil {
		return nil, err
	}
	length, err := m.ChunkLength(o.Context, o.Progress)
	if err != nil {
		return nil, err
	}
	lang.See = m.Vision.ForTexts(ctx)
	if o.Context == 0 {
		lang.Longest = engine.LongestChunk(m.Spec)
	}
	text, err := lang.Chunks(o.Text, length, o.MaxChunks, o.Progress)
	if err != nil {
		return nil, err
	}
	defer func() { _ = text.Close() }() // it was only read
	count, err := seekShard(text, o)
	if err != nil {
		return nil, err
	}

	length = text.Length()
	if o.KeepTokens && text.HasImages() {
		o.KeepTokens = false
		o.Progress.Notef("the matrix stores no tokens, since %s has images: give quantize that as --calibration too",
			o.Text.Name())
	}
	result := &imatrixfile.Matrix{Datasets: []string{o.Text.Name()}, ChunkSize: length}
	if o.KeepTokens {
		if count*length > imatrixfile.MaxTokens {
			return nil, fmt.Errorf("%d calibration tokens are more than the %d that a file stores: "+
				"use --no-tokens or --chunks", count*length, imatrixfile.MaxTokens)
		}
		result.Vocabulary = lang.Fingerprint()
	}
	c := newCollector(m, count, o.Progress)
	for result.Chunks < count {
		chunks, err := text.Next(min(m.LongSweepChunks(length), count-result.Chunks))
		if err != nil {
			return nil, err
		}
		if len(chunks) == 0 {
			return nil, fmt.Errorf("%s became shorter while it was read: run the command again", o.Text.Name())
		}
		if _, err := m.Sweep(ctx, chunks, c.sweep); err != nil {
			return nil, err
		}
		result.Chunks += len(chunks)
		for i := 0; o.KeepTokens && i < len(chunks); i++ {
			result.Tokens = append(result.Tokens, chunks[i]...)
		}
	}
	result.Entries = c.entries()
	return result, c.err
}

// OnChunks is Run for chunks that are at hand, all of one length.
func OnChunks(
	ctx context.Context, m *engine.Model, chunks [][]int32, progress job.Progress,
) (*imatrixfile.Matrix, error) {
	c := newCollector(m, len(chunks), progress)
	for group := range slices.Chunk(chunks, m.LongSweepChunks(len(chunks[0]))) {
		if _, err := m.Sweep(ctx, group, c.sweep); err != nil {
			return nil, err
		}
	}
	return &imatrixfile.Matrix{Entries: c.entries(), Chunks: len(chunks), ChunkSize: len(chunks[0])}, c.err
}

// seekShard skips the chunks before the shard, and returns how many it has.
func seekShard(text *corpus.Reader, o Options) (int, error) {
	total := text.Chunks()
	if o.Shards == 0 {
		return total, nil
	}
	if total < o.Shards {
		return 0, fmt.Errorf("%s gives %d chunks, too few for %d shards: use fewer shards or more text",
			o.Text.Name(), total, o.Shards)
	}
	first, end := o.Shard*total/o.Shards, (o.Shard+1)*total/o.Shards
	for range first {
		if _, err := text.Next(1); err != nil {
			return 0, err
		}
	}
	return end - first, nil
}
