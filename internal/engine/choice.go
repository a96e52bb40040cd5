package engine

import (
	"errors"
	"fmt"

	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// Choice is the Route of one model, whose Engine is not "auto".
type Choice struct {
	Route
	Spec *arch.Spec
	// passedOver is why zq's engine was not taken, if it was the first choice.
	passedOver error
}

// Choose returns an error if New would refuse src. Only llama.cpp's trial reads weights.
func Choose(src *source.Model, s job.Settings) (c Choice, err error) {
	if spec, err := Check(src); err == nil && typesTokens(src, spec) {
		s = OwnFirst(s)
	}
	c.Route, err = RouteOf(s)
	if err != nil {
		return c, err
	}
	if c.Engine != Llama {
		c.Spec, err = Check(src)
		kind, _ := src.Meta.String("general.type")
		if c.Engine == Own || !errors.Is(err, arch.ErrUnsupported) || kind != "" && kind != "model" {
			c.Engine = Own
			return c, err
		}
		c.passedOver, s.Engine = err, Llama
		w, _ := wishOf(s) // RouteOf has checked the rest
		c.Route, err = w.llamaRoute()
		if err != nil {
			return c, fmt.Errorf("%w; llama.cpp may run it, but %w", c.passedOver, err)
		}
	}
	c.Spec, err = arch.Outline(src.Meta, src.Infos())
	if err == nil && src.Stored() != "" {
		err = llamacpp.Try(src.Stored(), llamacpp.Options{Pooling: int(c.Spec.Pooling)})
	}
	if err != nil && c.passedOver != nil {
		err = fmt.Errorf("%w; and %w", c.passedOver, err)
	}
	return c, err
}

// Engine returns Own or Llama.
func (m *Model) Engine() string {
	if m.Native() == nil {
		return Llama
	}
	return Own
}

// NeedsOwn returns an error if llama.cpp runs the model. what is a flag or a command.
func (m *Model) NeedsOwn(what string) error {
	if m.Native() != nil {
		return nil
	}
	if _, err := Check(m.Source); err != nil {
		return fmt.Errorf("%s needs zq's own engine, which cannot run %s: %w", what, m.Source.Name, err)
	}
	return fmt.Errorf("%s needs zq's own engine: give --engine zq", what)
}
