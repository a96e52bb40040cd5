package host

import (
	"context"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/storage/hub"
)

// Offer is a model that can be asked for.
type Offer struct {
	Name  string
	Added time.Time
	Task  Task
	// FileBytes is 0 for a hub id. Bytes and Context are 0 unless the model is loaded.
	FileBytes, Bytes int64
	Context          int
	// Expires is when an idle model is to be unloaded, or zero if it stays.
	Expires time.Time
}

func (h *Host) offer(e *entry) Offer {
	o := Offer{Name: e.name, Added: e.added, Task: h.task(e), FileBytes: hub.Size(e.ref)}
	if e.model != nil {
		o.Bytes, o.Context = e.bytes, e.model.context
	}
	if e.model != nil && e.keepAlive != nil {
		o.Expires = e.lastUsed.Add(*e.keepAlive)
	}
	return o
}

// Offers lists the models.
func (h *Host) Offers() (offers []Offer) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.scan()
	for _, e := range h.entries {
		// A file may have been found while it was still being written.
		if o := h.offer(e); o.Task != noTask {
			offers = append(offers, o)
		}
	}
	return offers
}

// Details is what a model's headers say.
type Details struct {
	Offer
	inspect.Model
	Template string
	Predicts bool
	// Sees says that the model has a vision tower.
	Sees bool
}

// Details reads a model's headers without loading it.
func (h *Host) Details(ctx context.Context, name string) (d Details, err error) {
	h.mutex.Lock()
	e, err := h.find(name)
	if err == nil {
		d.Offer = h.offer(e)
	}
	h.mutex.Unlock()
	if err != nil {
		return d, err
	}
	settings := h.options.Settings
	settings.Adapters, settings.Progress = nil, nil
	if !h.isFirst(e) {
		settings.MMProj = ""
	}
	src, err := source.Open(ctx, e.ref, source.Options{Settings: settings, HeadersOnly: true})
	if err != nil {
		return d, e.unusable(err)
	}
	d.Model, d.Predicts = inspect.Of(src), arch.PoolingOf(src.Meta) == arch.NoPooling
	d.Sees = src.HasTower()
	d.Template, _ = src.Meta.String(templateKey)
	return d, src.Close()
}

// Properties is how a loaded model is served.
type Properties struct {
	// BOS and EOS are the spellings of those tokens, or "".
	Name, Template, BOS, EOS string
	Sees                     bool
	Context, Slots           int
	// Sampling is what a request gets that sets nothing.
	Sampling decode.Sampling
}

// Properties returns how a model is served, and loads it if need be. defaults are the sampling settings of the
// protocol that asks.
func (h *Host) Properties(ctx context.Context, name string, defaults decode.Sampling) (p Properties, err error) {
	err = h.use(ctx, name, func(m *loaded) error {
		t := m.language.Tokenizer
		bos, _ := t.BOS()
		eos, _ := t.EOS()
		p = Properties{
			Name: m.entry.name, BOS: string(t.Piece(bos)), EOS: string(t.Piece(eos)),
			Context: m.context, Slots: h.options.Concurrent,
		}
		if m.decoder != nil {
			p.Template, p.Sees = m.template.Source(), m.engine.Vision.HasTower() && m.engine.CheckImages() == nil
			p.Sampling = m.decoder.Sampling(decode.Request{Defaults: defaults}).Over(sample.Neutral())
		}
		return nil
	})
	return p, err
}

// Slot is a place in a model's batch.
type Slot struct {
	Busy bool
	// Task numbers a model's sequences. Context is 0 unless the model is loaded.
	Task, Context          int
	Prompt, Cached, Output int
}

// Slots returns a model's slots, the busy ones first. It does not load the model.
func (h *Host) Slots(name string) ([]Slot, error) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	e, err := h.find(name)
	if err != nil {
		return nil, err
	}
	slots, m := make([]Slot, h.options.Concurrent), e.owner().model
	if m == nil || m.scheduler == nil {
		return slots, nil
	}
	for i, q := range m.scheduler.Status().Running {
		slots[i] = Slot{Busy: true, Task: q.Task, Prompt: q.Prompt, Cached: q.Memory + q.Disk, Output: q.Output}
	}
	for i := range slots {
		slots[i].Context = m.context
	}
	return slots, nil
}
