package eval

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"reflect"
	"slices"

	"github.com/zenlm/zq/internal/measure/kld"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// layerSamples is how many chunks ByLayer looks at.
const layerSamples = 2

// openTexts returns the texts, and for each the saved pass over it or nil.
func (r *evaluation) openTexts(ctx context.Context) (texts []*kld.Samples, saved []kld.Reference, err error) {
	var named []corpus.Text
	for _, path := range joined(r.Text, r.Texts) {
		named = append(named, corpus.File(path))
	}
	if named == nil && r.saved != nil {
		for _, text := range r.saved.Texts {
			text.Limit(r.Chunks)
			if r.Context != 0 && r.Context != text.Context {
				return nil, nil, fmt.Errorf("%s was saved at a context of %d: leave out --ctx", r.Base, text.Context)
			}
		}
		return r.saved.Texts, r.saved.References, nil
	}
	if named == nil {
		named = []corpus.Text{corpus.HeldOut()}
	}
	reader := r.base // its template and tokenizer are the ones to trust
	if reader == nil {
		reader = r.models[0]
	}
	for i, text := range named {
		reading := kld.Reading{Context: r.Context, MaxChunks: r.Chunks, ChunkChats: r.ChunkChats, Progress: r.Progress}
		reading.See = reader.Vision.ForTexts(ctx)
		var own *kld.Samples
		if r.saved != nil && i < len(r.saved.Texts) {
			own = r.saved.Texts[i]
			own.Limit(r.Chunks)
			if !own.Chats {
				reading.MaxChunks = own.Count
			}
			reading.Context = cmp.Or(r.Context, own.Context)
		}
		samples, err := kld.Open(reader, text, reading)
		if err != nil {
			return nil, nil, err
		}
		r.opened = append(r.opened, samples.Close)
		texts = append(texts, samples)
		saved = append(saved, nil)
		if r.saved != nil {
			saved[i], err = r.savedPass(i, samples, own)
			if err != nil {
				return nil, nil, err
			}
		}
	}
	return texts, saved, nil
}

// savedPass checks that a named text is the one that was saved in its place.
func (r *evaluation) savedPass(index int, named, own *kld.Samples) (kld.Reference, error) {
	if own != nil {
		given, err := named.Peek(named.Count)
		if kept, _ := own.Peek(named.Count); err != nil || reflect.DeepEqual(given, kept) {
			return r.saved.References[index], err
		}
	}
	return nil, fmt.Errorf("%s was not saved from %s as text %d, with these options: leave out -f, or save it again",
		r.Base, named.Name, index+1)
}

func (r *evaluation) scoreTexts(ctx context.Context) error {
	if len(r.models) == 0 && r.SaveBase == "" {
		return nil
	}
	texts, saved, err := r.openTexts(ctx)
	if err != nil {
		return err
	}
	if err := r.warnOfOverlap(ctx, texts); err != nil {
		return err
	}
	task := kld.Options{Models: r.models, Base: r.base, Worst: r.Worst, Progress: r.Progress}
	var saver *kld.Saver
	if r.SaveBase != "" {
		saver, err = kld.NewSaver(r.SaveBase, r.base, texts)
		if err != nil {
			return err
		}
		defer saver.Abort()
		task.Keep = saver.Keep
	}
	rows := make([][]Row, len(r.models))
	for i, text := range texts {
		task.Samples, task.Saved, task.ByPosition = text, saved[i], r.ByPosition && !text.Chats
		own, err := r.scoreText(ctx, task)
		if err != nil {
			return err
		}
		for j, row := range own {
			rows[j] = append(rows[j], row)
		}
	}
	r.result.Results = append(r.result.Results, slices.Concat(rows...)...)
	if saver != nil {
		return saver.Commit()
	}
	return nil
}

func (r *evaluation) scoreText(ctx context.Context, task kld.Options) (rows []Row, err error) {
	first, err := task.Samples.Peek(layerSamples)
	if err != nil {
		return nil, err
	}
	summaries, err := kld.Run(ctx, task)
	for i := 0; err == nil && i < len(summaries); i++ {
		m := r.models[i]
		row := Row{
			Model: r.names[i], Base: r.Base,
			Text: task.Samples.Name, Context: task.Samples.Context, Chats: task.Samples.Chats,
		}
		for _, t := range m.Source.Tensors {
			row.Bytes += t.Bytes()
		}
		for _, path := range m.Source.Paths {
			if info, err := os.Stat(path); err == nil {
				row.FileBytes += info.Size()
			}
		}
		row.fill(summaries[i], i == 0)
		if r.ByLayer || r.ByPosition || r.Worst > 0 {
			row.Detail, err = r.detail(ctx, i, summaries[i], first)
		}
		rows = append(rows, row)
	}
	return rows, err
}

func (r *evaluation) detail(ctx context.Context, model int, s kld.Summary, first []kld.Sample) (*Detail, error) {
	d := &Detail{}
	t, err := tokenizer.Load(r.models[model].Source.Meta)
	if err != nil {
		return nil, err
	}
	for _, m := range s.Worst {
		d.Worst = append(d.Worst, Moved{
			m.KLD, m.Chunk, t.Decode(m.Before),
			t.Decode([]int32{m.Target}), t.Decode([]int32{m.Top}), t.Decode([]int32{m.BaseTop}),
		})
	}
	for bits, mean := range s.Positions {
		last := min(1<<bits, len(first[0].Tokens)-1) - 1
		d.Positions = append(d.Positions, Position{1 << bits >> 1, last, *estimate(mean, plain)})
	}
	if !r.ByLayer {
		return d, nil
	}
	layers, err := kld.ByLayer(ctx, r.models[model], r.base, first)
	for i, l := range layers {
		d.Layers = append(d.Layers, Layer{fmt.Sprintf("blk.%d", i-1), l.Attention, l.FeedForward, l.Total})
		d.Layers[0].Name = "token_embd"
	}
	return d, err
}
