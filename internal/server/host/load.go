package host

import (
	"cmp"
	"context"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/steering"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/onload"
	"github.com/zenlm/zq/internal/server/scheduler"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

const templateKey = "tokenizer.chat_template"

// OwnDraft is the Options.Draft that names the model's own MTP head.
const OwnDraft = "mtp"

// loaded is a model in memory.
type loaded struct {
	entry    *entry
	engine   *engine.Model
	language *prompt.Language
	context  int
	closers  []func()
	stamps   filestamp.Set // of the files that it is read from

	// For a model that predicts.
	scheduler        *scheduler.Scheduler
	template         *chat.Template
	decoder          *decode.Decoder
	pages, pageBytes int
	// If windows is not 0, only so many pages have their part for the sliding layers, which pageBytes leaves out.
	windows, windowBytes int

	// A base has variants, by name, and each of those has its variant in the base's scheduler.
	views    []view
	variants map[string]*loaded
	variant  *scheduler.Variant

	// For a model that embeds or ranks.
	session func() (*engine.Session, error)
}

func (m *loaded) close() {
	for _, release := range slices.Backward(m.closers) {
		release()
	}
	*m = loaded{entry: m.entry}
	debug.FreeOSMemory() // --memory counts on it
}

func (h *Host) open(e *entry) (*loaded, error) {
	m := &loaded{entry: e}
	if err := h.fill(m); err != nil {
		m.close()
		return nil, err
	}
	return m, nil
}

func (h *Host) fill(m *loaded) error {
	o := h.options
	settings := o.Settings
	if !h.isFirst(m.entry) {
		settings.Adapters, settings.MMProj = nil, ""
	}
	src, err := onload.Open(h.life, m.entry.ref, o.Quantization, settings)
	if err != nil {
		return err
	}
	m.closers = append(m.closers, func() { _ = src.Close() }) // it was only read
	if err := m.watch(src); err != nil {
		return err
	}
	if err := h.openVariants(m, src); err != nil {
		return err
	}
	if err := o.Rope.apply(src.Meta); err != nil {
		return err
	}
	m.engine, err = engine.New(h.life, src, o.Settings)
	if err != nil {
		return fmt.Errorf("%s: %w", m.entry.ref, err)
	}
	m.closers = append(m.closers, m.engine.Close)
	m.engine.UseCache(o.CacheType)
	m.context = m.engine.Spec.Context
	if m.engine.HeadName() != "" {
		return h.fillPredictor(m)
	}
	m.language, err = prompt.Load(src.Meta)
	if err != nil {
		return err
	}
	if err := h.loadVariants(m); err != nil {
		return err
	}
	m.context, err = m.language.MaxLength(min(m.context, cmp.Or(o.Context, m.context)))
	if err != nil {
		return err
	}
	m.session = sync.OnceValues(func() (*engine.Session, error) { return m.engine.NewSession(h.life) })
	err = h.reserve(m.entry, h.weightBytes(src))
	if err == nil {
		_, err = m.session()
	}
	return err
}

func (h *Host) fillPredictor(m *loaded) (err error) {
	if err := h.openDecoder(m); err != nil {
		return err
	}
	o, src := h.options, m.engine.Source
	plan := scheduler.Options{
		Variant: scheduler.Variant{Label: m.entry.name}, Concurrent: o.Concurrent, BatchTokens: o.BatchTokens,
		Disk: h.disk, DraftTokens: o.DraftTokens, Turn: &h.turn, Log: o.Log,
	}
	engines := []*engine.Model{m.engine}
	weights := h.weightBytes(src) + m.variantBytes()
	if o.Draft == OwnDraft && h.isFirst(m.entry) {
		if err := m.engine.UseDraft(); err != nil {
			return fmt.Errorf("--draft %s: %w", OwnDraft, err)
		}
		plan.MTP = true
	} else if o.Draft != "" && h.isFirst(m.entry) && source.IsDraftFile(o.Draft) {
		if err := m.engine.UseDraftFile(h.life, o.Draft, o.Settings); err != nil {
			return fmt.Errorf("--draft: %w", err)
		}
		plan.MTP = true
	} else if o.Draft != "" && h.isFirst(m.entry) {
		draft, err := h.openDraft(m)
		if err != nil {
			return err
		}
		m.engine.MakeRoomFor(draft, o.Progress)
		weights += h.weightBytes(draft.Source)
		plan.NewDrafter = func(ctx context.Context) (scheduler.Drafter, error) { return draft.NewSession(ctx) }
		engines = append(engines, draft)
	}
	plan.Prepare = func() (bool, error) { return engine.RepackNext(engines...) }
	if file := m.engine.DraftFile(); file != nil {
		weights += h.weightBytes(file)
		if err := m.watch(file); err != nil {
			return err
		}
	}
	// Recurrent states have a budget of their own, so the pool sees them as weights.
	stateBytes := int64(m.engine.StateBytes())
	plan.Snapshots = h.snapshotCount(stateBytes, weights)
	weights += int64(2*o.Concurrent+plan.Snapshots) * stateBytes
	if err := h.size(m, weights); err != nil {
		return err
	}
	if err := h.reserve(m.entry, weights+m.poolBytes()); err != nil {
		return err
	}
	var identity, steered string
	if h.disk != nil {
		identity, err = src.Fingerprint(h.life, o.Threads)
		if err != nil {
			return err
		}
	}
	if err := h.loadVariants(m); err != nil {
		return err
	}
	if h.isFirst(m.entry) {
		if err := steering.Apply(m.engine, o.Steering); err != nil {
			return err
		}
		steered = m.engine.Steering.Fingerprint()
	}
	base, err := scheduler.Load(h.life, m.engine, identity+steered, m.pages)
	if err != nil {
		return err
	}
	plan.Engine, plan.Spell, plan.Context, plan.Pages = base, h.speller(m), m.context, m.pages
	plan.Window, _ = m.engine.Window()
	plan.Windows = m.windows
	m.scheduler = scheduler.New(plan)
	m.closers = append(m.closers, m.scheduler.Close)
	for _, v := range m.views {
		own := m.variants[v.name]
		own.scheduler = m.scheduler
		own.variant = &scheduler.Variant{
			Engine: base.Variant(own.engine, identity+"+"+v.digest), Label: v.name, Spell: h.speller(own),
		}
	}
	return nil
}

// isFirst reports whether an entry is the one that options for a single model are about.
func (h *Host) isFirst(e *entry) bool {
	return len(h.options.Models) > 0 && e.ref == h.options.Models[0]
}

func (h *Host) openDecoder(m *loaded) (err error) {
	meta := m.engine.Source.Meta
	own, _ := meta.String(templateKey)
	if h.options.Template != "" {
		meta.Set(templateKey, h.options.Template)
		meta.Delete(templateKey + ".tool_use")
	} else if strings.TrimSpace(own) == "" {
		h.options.Progress.Warnf("%s has no chat template, so chats use ChatML: give --chat-template for another",
			m.entry.name)
		meta.Set(templateKey, decode.ChatML)
	}
	m.decoder, err = decode.New(meta, m.engine.Spec.Vocabulary, h.options.Sampling)
	if err != nil {
		return err
	}
	m.decoder.Warn(h.options.Progress, m.entry.name)
	m.language, m.decoder.See = m.decoder.Language, m.engine.See
	m.template, err = m.decoder.Template()
	if err != nil {
		return fmt.Errorf("%w: give --chat-template", err)
	}
	return nil
}

// speller returns what the scheduler needs to reuse bytes, if it is to. A control token is kept apart from the
// text that spells it, by a byte that no text has.
func (h *Host) speller(m *loaded) func(token int32) string {
	if !h.options.ReuseBytes {
		return nil
	}
	t := m.language.Tokenizer
	return func(token int32) string {
		if t.IsControl(token) || softtoken.Is(token) {
			return fmt.Sprintf("\xff%d\xff", token)
		}
		return string(t.Piece(token))
	}
}

func (h *Host) openDraft(m *loaded) (*engine.Model, error) {
	settings := h.options.Settings
	settings.Adapters, settings.MMProj, settings.NoMMProj = nil, "", true
	draft, err := engine.Open(h.life, h.options.Draft, settings)
	if err != nil {
		return nil, fmt.Errorf("--draft: %w", err)
	}
	m.closers = append(m.closers, draft.Close)
	if err := m.watch(draft.Source); err != nil {
		return nil, err
	}
	t, err := tokenizer.Load(draft.Source.Meta)
	if err == nil {
		err = tokenizer.SameVocabulary(t, m.language.Tokenizer)
	}
	if err == nil {
		_, err = draft.NewSession(h.life)
	}
	if err != nil {
		return nil, fmt.Errorf("--draft %s cannot guess for %s: %w", h.options.Draft, m.entry.name, err)
	}
	return draft, nil
}
