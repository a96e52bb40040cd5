package quantize

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/quant/calibrate"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/text/corpus"
)

// readImportance returns the user's importance matrix, or nil.
func (r *run) readImportance() (*imatrixfile.Matrix, error) {
	if r.options.Imatrix == "" {
		return nil, nil
	}
	return imatrixfile.Read(r.options.Imatrix)
}

func (r *run) calibrationText() corpus.Text {
	if r.options.Calibration != "" {
		return corpus.File(r.options.Calibration)
	}
	return corpus.Calibration()
}

func (r *run) calibrate(ctx context.Context, chunks [][]int32) error {
	o := r.options
	m, err := r.openEngine(ctx, r.source)
	if err != nil {
		return err
	}
	defer m.Close()
	computed, err := calibrate.OnChunks(ctx, m, chunks, o.Progress)
	if err != nil {
		return err
	}
	computed.Datasets = []string{r.Importance}
	return r.useImportance(computed)
}

// useImportance gives each tensor its entry, and notes the gaps.
func (r *run) useImportance(m *imatrixfile.Matrix) error {
	var missing, unreached []string
	var entries []imatrixfile.Entry
	tied, fitted := r.source.Tensor(arch.Output) == nil, 0
	for i := range r.tensors {
		t := &r.tensors[i]
		entry := m.Entry(t.Source.Name)
		if entry != nil {
			fitted++
		} else if tied && t.Source.Name == arch.Embedding {
			entry = m.Entry(arch.Output)
		}
		if entry == nil {
			// An embedding is looked up, not multiplied, so most files have nothing on it.
			isRounded := quantblock.Calibrated(t.Type) && t.Type != t.Source.Type
			if isRounded && t.Source.Name != arch.Embedding && t.Source.Name != arch.Pooler {
				missing = append(missing, t.Source.Name)
			}
			continue
		}
		entry, err := entry.For(t.Source.TensorInfo)
		if err != nil {
			return fmt.Errorf("%s does not fit: %w", m.Path, err)
		}
		t.Importance = entry.Weights
		if !m.Legacy { // a legacy file counts chunks, not tokens
			t.Importance = entry.Smoothed()
			entries = append(entries, *entry)
		}
		if slices.Contains(entry.Counts, 0) && (m.Legacy || !strings.Contains(entry.Name, "_exps")) {
			unreached = append(unreached, t.Source.Name)
		}
	}
	if fitted == 0 {
		return fmt.Errorf("%s has no entry for any of its tensors, so it was made for another model: "+
			"compute one with \"zq imatrix\"", m.Path)
	}
	if len(missing) > 0 && r.Method == methodRTN {
		r.notef("%s has no entry for %s, such as %q, whose columns are weighted alike",
			r.Importance, countTensors(len(missing)), missing[0])
	}
	if len(unreached) > 0 && r.Method == methodRTN {
		r.notef("no calibration token reached some part of %s, such as %q, whose columns are weighted alike",
			countTensors(len(unreached)), unreached[0])
	}
	if r.Method == methodRTN {
		r.noteScarcity(entries)
	}
	for _, entry := range m.Entries {
		if entry.Name != arch.Output && r.source.Tensor(entry.Name) == nil {
			r.options.Progress.Warnf("%s has an entry for %q, which the model lacks: "+
				"check that it was made for this model", m.Path, entry.Name)
			break
		}
	}
	r.recordImportance(m)
	return nil
}

func (r *run) noteScarcity(entries []imatrixfile.Entry) {
	if note := imatrixfile.Scarcity(entries); note != "" {
		r.notef("%s", note)
	}
}

// recordImportance sets llama.cpp's keys. Folders are left out of names, so that
// the file neither shows nor depends on where it was made.
func (r *run) recordImportance(m *imatrixfile.Matrix) {
	meta := r.source.Meta
	if r.options.Imatrix != "" {
		meta.Set("quantize.imatrix.file", filepath.Base(r.options.Imatrix))
	}
	if len(m.Datasets) > 0 {
		meta.Set("quantize.imatrix.dataset", filepath.Base(m.Datasets[0]))
	}
	meta.Set("quantize.imatrix.entries_count", uint32(len(m.Entries)))
	meta.Set("quantize.imatrix.chunks_count", uint32(m.Chunks))
}
