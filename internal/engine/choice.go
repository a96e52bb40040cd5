package engine

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// The values of job.Settings.Engine, besides "auto".
const (
	Own   = "zq"
	Llama = "llama"
)

// Route is where some settings send any model.
type Route struct {
	// Engine is Own, Llama, or "auto" if that depends on the model.
	Engine string
	// Metal is the name of that device, if it is to be used.
	Metal string
}

// RouteOf checks that the settings' engine and device go together, and are here.
func RouteOf(s job.Settings) (r Route, err error) {
	device, err := gpu.Parse(s)
	name, nameErr := usageerr.Choice("--engine", cmp.Or(s.Engine, "auto"), "auto", Own, Llama)
	r.Engine = name
	switch {
	case err != nil || nameErr != nil:
		return r, cmp.Or(err, nameErr)
	case name == Own && device.Kind == "metal" || name == Llama && device.Kind == "cuda":
		return r, usageerr.Errorf("--engine %s does not run on --device %s: leave out one of them", name, device.Kind)
	case name == Llama && !llamacpp.Built:
		return r, fmt.Errorf("--engine llama cannot be used: %w", llamacpp.ErrNotBuilt)
	case device.Kind == "cuda":
		r.Engine = Own
	case device.Kind == "metal" || device.Kind == "auto" && name != Own:
		metal, _, err := llamacpp.Metal()
		if err != nil && device.Kind == "metal" {
			return r, fmt.Errorf("--device metal cannot be used: %w", err)
		} else if err == nil && (s.GPULayers == nil || *s.GPULayers > 0) {
			r = Route{Llama, metal}
		}
	}
	return r, nil
}

// OwnFirst returns settings for work that zq's engine does better: Metal is then used only if it was named.
func OwnFirst(s job.Settings) job.Settings {
	device, _ := gpu.Parse(s) // New reports an error
	if r, _ := RouteOf(s); r.Metal != "" && device.Kind == "auto" && !strings.EqualFold(s.Engine, Llama) {
		s.Device = "cpu"
	}
	return s
}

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
		if !llamacpp.Built {
			return c, fmt.Errorf("%w; llama.cpp may run it, but %w", err, llamacpp.ErrNotBuilt)
		}
		c.Engine, c.passedOver = Llama, err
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
