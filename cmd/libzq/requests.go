package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/zenlm/zq"
	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

var (
	getenv = os.Getenv
	models sync.Map
	prober sync.Once
)

type request struct {
	Do string
	// Command is the path of the zq program, if the host has one.
	Command string
	// Model is the handle of an open model.
	Model    uint64
	Name     string
	Text     string
	Messages []zq.Message
	// Options has the fields of the Go type, in any letter case and with any underscores.
	Options map[string]json.RawMessage
}

type openModel struct {
	*zq.Model
	life context.Context
	end  func()
}

func decode(text []byte, into any) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("it takes %s, not this %s", wrong.Type, wrong.Value)
	}
	return err
}

func (r *request) options(into any) error {
	for name, value := range r.Options {
		one, _ := json.Marshal(map[string]json.RawMessage{strings.ReplaceAll(name, "_", ""): value}) // it was parsed
		if err := decode(one, into); err != nil {
			reason := strings.TrimPrefix(err.Error(), "json: ")
			return usageerr.Errorf("%s cannot use the option %q: %s", r.Do, name, reason)
		}
	}
	return nil
}

func (c *call) run(text []byte) (any, error) {
	var r request
	if err := decode(text, &r); err != nil {
		return nil, usageerr.Errorf("the request is not one that libzq knows: %w", err)
	}
	prober.Do(func() { llamacpp.Prober = r.Command }) // the default is the host's own program
	settings := job.Settings{Device: "auto", Hub: hub.FromEnvironment(getenv), Progress: c.progress}
	switch r.Do {
	case "open":
		open := func(ctx context.Context, o zq.Options) (uint64, error) { return c.open(ctx, r.Name, o) }
		return runJob(c, &r, zq.Options{Settings: settings}, open)
	case "generate", "embed":
		return c.useModel(&r)
	case "close":
		return true, closeModel(r.Model)
	case "quantize":
		return runJob(c, &r, quantize.Options{Settings: settings, Model: r.Name}, quantize.Run)
	case "evaluate":
		return runJob(c, &r, eval.Options{Settings: settings, Model: r.Name}, eval.Run)
	case "bench":
		return runJob(c, &r, bench.Options{Settings: settings, Model: r.Name, Self: r.Command}, benchRows)
	}
	return nil, usageerr.Errorf(`"do" is %q: give open, generate, embed, close, quantize, evaluate or bench`, r.Do)
}

func benchRows(ctx context.Context, o bench.Options) ([]bench.Row, error) {
	result, err := bench.Run(ctx, o)
	return result.Rows, err
}

func runJob[Options, Result any](
	c *call, r *request, o Options, run func(context.Context, Options) (Result, error),
) (any, error) {
	if err := r.options(&o); err != nil {
		return nil, err
	}
	return run(c.ctx, o)
}

func (c *call) open(ctx context.Context, name string, o zq.Options) (uint64, error) {
	m, err := zq.Open(ctx, name, o)
	if err != nil {
		return 0, err
	}
	handle := handles.Add(1)
	life, end := context.WithCancel(context.Background())
	models.Store(handle, openModel{m, life, end})
	c.opened.Store(handle)
	return handle, nil
}

func closeModel(handle uint64) error {
	found, ok := models.LoadAndDelete(handle)
	if !ok {
		return nil
	}
	found.(openModel).end()
	return found.(openModel).Close()
}

func (c *call) useModel(r *request) (result any, err error) {
	found, ok := models.Load(r.Model)
	if !ok {
		return nil, zq.ErrClosed
	}
	m := found.(openModel)
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	defer context.AfterFunc(m.life, cancel)()
	if r.Do == "embed" {
		result, err = m.Embed(ctx, r.Text)
	} else {
		result = true
		err = c.generate(ctx, m.Model, r)
	}
	if err != nil && m.life.Err() != nil {
		err = zq.ErrClosed
	}
	return result, err
}

func (c *call) generate(ctx context.Context, m *zq.Model, r *request) error {
	var o zq.GenerateOptions
	if err := r.options(&o); err != nil {
		return err
	}
	pieces := m.Generate(ctx, r.Text, o)
	if r.Messages != nil {
		pieces = m.Chat(ctx, r.Messages, o)
	}
	for piece, err := range pieces {
		if err != nil {
			return err
		}
		c.send(event{"piece": piece})
	}
	return nil
}
