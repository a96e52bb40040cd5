package host

import (
	"cmp"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/answer"
	"github.com/zenlm/zq/internal/chat"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/isq"
	"github.com/zenlm/zq/internal/language"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/sample"
	"github.com/zenlm/zq/internal/schedule"
	"github.com/zenlm/zq/internal/source"
	"github.com/zenlm/zq/internal/steer"
	"github.com/zenlm/zq/internal/tokenizer"
)

const (
	templateKey = "tokenizer.chat_template"
	chatML      = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" +
		"{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
	// defaultCacheBytes is the most that a pool takes unless the context is asked for.
	defaultCacheBytes = 4 << 30
)

// loaded is a model in memory.
type loaded struct {
	entry    *entry
	engine   *engine.Model
	language *language.Language
	context  int
	closers  []func()

	// For a model that predicts.
	scheduler *schedule.Scheduler
	template  *chat.Template
	stops     []string // that a template which is not the model's own needs
	syntax    answer.Syntax
	reasons   bool
	sampling  sample.Options
	// pieces is each token's text in an answer, and "" for one that has none.
	pieces           []string
	pages, pageBytes int

	// A base has variants, by name, and each of those its variant.
	views    []view
	variants map[string]*loaded
	variant  *schedule.Variant

	// For one that embeds or ranks.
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
		settings.Adapters = nil
	}
	src, err := isq.Open(h.life, m.entry.ref, o.Quantization, settings)
	if err != nil {
		return err
	}
	m.closers = append(m.closers, func() { _ = src.Close() }) // it was only read
	if err := cmp.Or(h.openVariants(m, src), o.Rope.apply(src.Meta)); err != nil {
		return err
	}
	if m.engine, err = engine.New(h.life, src, o.Settings); err != nil {
		return fmt.Errorf("%s: %w", m.entry.ref, err)
	}
	m.closers = append(m.closers, m.engine.Close)
	m.engine.UseCache(o.CacheType)
	if m.language, err = language.Load(src.Meta); err != nil {
		return err
	}
	if m.context = m.engine.Spec.Context; m.engine.HeadName() != "" {
		return h.fillPredictor(m)
	}
	if err := h.loadVariants(m, ""); err != nil {
		return err
	}
	m.context, err = m.language.MaxLength(min(m.context, cmp.Or(o.Context, m.context)))
	if err != nil {
		return err
	}
	m.session = sync.OnceValues(func() (*engine.Session, error) { return m.engine.NewSession(h.life) })
	if err = h.reserve(m.entry, weightBytes(src)); err == nil {
		_, err = m.session()
	}
	return err
}

// weightBytes is what the packed matrices take, with a tenth for their scales and the buffers.
func weightBytes(src *source.Model) (bytes int64) {
	for _, t := range src.Tensors {
		bytes += max(t.Bytes(), t.Elements()*7/16) // codebooks are expanded
	}
	return bytes + bytes/10
}

func (h *Host) fillPredictor(m *loaded) (err error) {
	o, src := h.options, m.engine.Source
	plan := schedule.Options{
		Concurrent: o.Concurrent, BatchTokens: o.BatchTokens, Disk: h.disk, Variant: schedule.Variant{Label: m.entry.name}, Turn: &h.turn, Log: o.Log, DraftTokens: o.DraftTokens,
	}
	if err := cmp.Or(h.readText(m), h.size(m, &plan)); err != nil {
		return err
	}
	bytes := weightBytes(src) + m.variantBytes() + int64(plan.Pages)*int64(m.pageBytes)
	if o.Draft != "" && h.isFirst(m.entry) {
		if plan.Draft, err = h.openDraft(m); err != nil {
			return err
		}
		bytes += weightBytes(plan.Draft.Source)
	}
	if err := h.reserve(m.entry, bytes); err != nil {
		return err
	}
	if h.disk != nil {
		if plan.Identity, err = src.Fingerprint(h.life, o.Threads); err != nil {
			return err
		}
	}
	if err := h.loadVariants(m, plan.Identity); err != nil {
		return err
	}
	if h.isFirst(m.entry) {
		if err := steer.Apply(m.engine, o.Steering); err != nil {
			return err
		}
		plan.Identity += m.engine.Steering.Fingerprint()
	}
	if o.ReuseBytes {
		plan.Spell = m.spell
	}
	if m.scheduler, err = schedule.New(h.life, m.engine, plan); err == nil {
		m.closers = append(m.closers, m.scheduler.Close)
	}
	for _, v := range m.variants {
		v.scheduler = m.scheduler
	}
	return err
}

// isFirst reports whether an entry is the one that options for a single model are about.
func (h *Host) isFirst(e *entry) bool {
	return len(h.options.Models) > 0 && e.ref == h.options.Models[0]
}

// size fits the context and the pool to each other.
func (h *Host) size(m *loaded, plan *schedule.Options) (err error) {
	o := h.options
	if o.Context > 0 {
		if m.context, err = m.engine.ChunkLength(o.Context, o.Progress); err != nil {
			return err
		}
	}
	m.pageBytes = m.engine.PageBytes()
	one, budget := (m.context+matrix.PagePositions-1)/matrix.PagePositions, o.CacheBytes
	if budget == 0 {
		if budget = defaultCacheBytes; o.Memory > 0 {
			budget = min(budget, o.Memory/4)
		}
		if budget = min(budget, int64(min(one*o.Concurrent, m.engine.CardPages()))*int64(m.pageBytes)); o.Context > 0 {
			budget = max(budget, int64(one)*int64(m.pageBytes))
		}
	}
	plan.Pages = int(min(budget/int64(m.pageBytes), 1<<20))
	switch room := plan.Pages * matrix.PagePositions; {
	case room == 0 || room < o.Context:
		return fmt.Errorf("--kv-memory holds %d tokens of %s, and a request may have %d: give %d bytes or more, or lower --ctx", room, m.entry.name, m.context, one*m.pageBytes)
	case room < m.context:
		o.Progress.Notef("the context of %s is %d of its %d tokens, which is what --kv-memory holds", m.entry.name, room, m.context)
		m.context = room
	}
	plan.Context, m.pages = m.context, plan.Pages
	return nil
}

func (h *Host) readText(m *loaded) (err error) {
	meta, t := m.engine.Source.Meta, m.language.Tokenizer
	own, _ := meta.String(templateKey)
	if h.options.Template != "" {
		meta.Set(templateKey, h.options.Template)
		meta.Delete(templateKey + ".tool_use")
	} else if strings.TrimSpace(own) == "" {
		h.options.Progress.Warnf("%s has no chat template, so chats use ChatML: give --chat-template for another", m.entry.name)
		meta.Set(templateKey, chatML)
	}
	if m.template, err = m.language.Template(); err != nil {
		return fmt.Errorf("%w: give --chat-template", err)
	}
	if m.template.Source() == chatML {
		m.stops = []string{"<|im_end|>"}
	}
	m.syntax, m.sampling = answer.SyntaxOf(m.template.Source()), samplingOf(meta)
	m.pieces = make([]string, m.engine.Spec.Vocabulary)
	for id := range int32(len(m.pieces)) {
		if piece := string(t.Piece(id)); !t.IsControl(id) || slices.Contains(answer.Markers, piece) {
			m.pieces[id] = piece
		}
	}
	m.reasons = strings.Contains(m.template.Source(), answer.ThinkEnd) || slices.Contains(m.pieces, answer.ThinkEnd)
	return nil
}

// samplingOf returns the authors' settings, and where they have none those of "zq run".
func samplingOf(meta *gguf.Metadata) sample.Options {
	read := func(key string, otherwise float64) float64 {
		if value, ok := meta.Float("general.sampling." + key); ok && value >= 0 {
			return value
		}
		return otherwise
	}
	o := sample.Options{
		Temperature: read("temp", 0.8), TopK: 40, TopP: min(read("top_p", 0.95), 1), MinP: min(read("min_p", 0.05), 1),
		RepeatPenalty: read("penalty_repeat", 1), RepeatLastN: 64,
	}
	if count, ok := meta.Int("general.sampling.top_k"); ok && count >= 0 {
		o.TopK = count
	}
	return o
}

// spell keeps a control token apart from the text that spells it, with a byte that no text has.
func (m *loaded) spell(token int32) string {
	t := m.language.Tokenizer
	if t.IsControl(token) {
		return fmt.Sprintf("\xff%d\xff", token)
	}
	return string(t.Piece(token))
}

func (h *Host) openDraft(m *loaded) (*engine.Model, error) {
	settings := h.options.Settings
	settings.Adapters = nil
	draft, err := engine.Open(h.life, h.options.Draft, settings)
	if err != nil {
		return nil, fmt.Errorf("--draft: %w", err)
	}
	m.closers = append(m.closers, draft.Close)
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
