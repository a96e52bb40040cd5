package host

import (
	"context"
	"time"

	"github.com/zenlm/zq/internal/describe"
	"github.com/zenlm/zq/internal/hub"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/source"
)

// Offer is a model that can be asked for.
type Offer struct {
	Name  string
	Added time.Time
	// FileBytes is 0 for a hub id. Bytes and Context are 0 unless the model is loaded.
	FileBytes, Bytes int64
	Context          int
}

func (e *entry) offer() Offer {
	o := Offer{Name: e.name, Added: e.added, FileBytes: hub.Size(e.ref)}
	if e.model != nil {
		o.Bytes, o.Context = e.bytes, e.model.context
	}
	return o
}

// Offers lists the models.
func (h *Host) Offers() (offers []Offer) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.scan()
	for _, e := range h.entries {
		offers = append(offers, e.offer())
	}
	return offers
}

// Details is what a model's headers say.
type Details struct {
	Offer
	describe.Model
	Template string
	Predicts bool
}

// Details does not load the model.
func (h *Host) Details(ctx context.Context, name string) (d Details, err error) {
	h.mutex.Lock()
	e, err := h.find(name)
	if err == nil {
		d.Offer = e.offer()
	}
	if h.mutex.Unlock(); err != nil {
		return d, err
	}
	settings := h.options.Settings
	settings.Adapters, settings.Progress = nil, nil
	src, err := source.Open(ctx, e.ref, source.Options{Settings: settings, HeadersOnly: true})
	if err != nil {
		return d, e.unusable(err)
	}
	d.Model, d.Predicts = describe.Of(src), model.PoolingOf(src.Meta) == model.NoPooling
	d.Template, _ = src.Meta.String(templateKey)
	return d, src.Close()
}
