package host

import (
	"cmp"
	"fmt"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// Variant is a fine-tune of the first model. It is loaded with that, and shares its matrices and its batch.
type Variant struct {
	Name string
	job.Adapter
}

func (h *Host) enterVariants() error {
	for _, v := range h.options.Variants {
		if v.Name == "" || h.named(v.Name) != nil {
			return usageerr.Errorf("%s needs a name that no other model has, not %q: give NAME=PATH", v.Path, v.Name)
		}
		base := h.entries[0]
		h.entries = append(h.entries, &entry{name: v.Name, ref: base.ref, added: base.added, base: base})
	}
	return nil
}

// owner returns the entry that is loaded and unloaded for e.
func (e *entry) owner() *entry { return cmp.Or(e.base, e) }

// view is a variant before it is loaded.
type view struct {
	*source.Model
	name, digest string
}

// openVariants opens each variant over the base, whose metadata must not have been changed yet.
func (h *Host) openVariants(m *loaded, base *source.Model) error {
	for i := 0; i < len(h.options.Variants) && h.isFirst(m.entry); i++ {
		v := h.options.Variants[i]
		src, digest, err := base.Vary(h.life, v.Adapter, source.Options{Settings: h.options.Settings})
		if err != nil {
			return err
		}
		m.views = append(m.views, view{src, v.Name, digest})
		m.closers = append(m.closers, func() { _ = src.Close() }) // it was only read
		if err := m.watch(src); err != nil {
			return err
		}
		if err := h.options.Rope.apply(src.Meta); err != nil {
			return err
		}
	}
	return nil
}

// variantBytes returns what the variants add to the base's memory.
func (m *loaded) variantBytes() (bytes int64) {
	for _, v := range m.views {
		for _, t := range v.Tensors {
			parts := []*source.Tensor{t}
			if p := t.Parts; p != nil {
				parts = []*source.Tensor{p.Added, p.Codes, p.Down, p.Up}
			}
			for _, part := range parts {
				if part != nil {
					bytes += part.Bytes()
				}
			}
		}
	}
	return bytes + bytes/5 // a scale takes two bytes in memory
}

// loadVariants builds each variant's engine and decoder. It must run before the base's first session.
func (h *Host) loadVariants(m *loaded) (err error) {
	m.variants = map[string]*loaded{}
	for _, v := range m.views {
		own := &loaded{context: m.context}
		h.mutex.Lock()
		own.entry = h.named(v.name)
		h.mutex.Unlock()
		own.engine, err = m.engine.Variant(h.life, v.Model)
		if err == nil {
			err = h.openDecoder(own)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", v.name, err)
		}
		m.variants[v.name] = own
	}
	return nil
}
