//go:build js

// Command zq-wasm runs one model in a JavaScript worker, for the package in bindings/browser.
// It calls the global zqReady with its functions, each of which returns a promise. Every
// package that it uses adds to what each visitor downloads.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"syscall/js"
	"unsafe"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/job"
)

var (
	ctx          = context.Background()
	conversation *reply.Conversation
	errStopped   = errors.New("the answer was stopped")
)

func main() {
	debug.SetGCPercent(10) // the weights are most of the heap, and memory is never given back
	js.Global().Call("zqReady", map[string]any{
		"open": promised(open), "say": promised(say), "logits": promised(logits), "reset": promised(reset),
	})
	select {}
}

// promised runs work apart from JavaScript's call, so that it may wait for a callback.
func promised(work func(arguments []js.Value) (any, error)) js.Func {
	return js.FuncOf(func(_ js.Value, arguments []js.Value) any {
		executor := js.FuncOf(func(_ js.Value, settle []js.Value) any {
			go func() {
				if result, err := work(arguments); err != nil {
					settle[1].Invoke(js.Global().Get("Error").New(err.Error()))
				} else {
					settle[0].Invoke(result)
				}
			}()
			return nil
		})
		defer executor.Release()
		return js.Global().Get("Promise").New(executor)
	})
}

func options(value js.Value, into any) error {
	decoder := json.NewDecoder(strings.NewReader(js.Global().Get("JSON").Call("stringify", value).String()))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(into); err != nil {
		return fmt.Errorf("the options cannot be used: %w", err)
	}
	return nil
}

// open takes a path and options.
func open(arguments []js.Value) (any, error) {
	var o struct {
		System  string
		Context int
	}
	if err := options(arguments[1], &o); err != nil {
		return nil, err
	}
	if err := usageerr.NotNegative("context", o.Context); err != nil {
		return nil, err
	}
	m, err := engine.Open(ctx, arguments[0].String(), job.Settings{Threads: 1})
	if err != nil {
		return nil, err
	} else if m.HeadName() == "" {
		return nil, fmt.Errorf("%s embeds or ranks texts, and generates none: use a language model", m.Source.Name)
	}
	m.CacheType = gguf.F32 // SIMD128 has no instructions for float16
	tokens := cmp.Or(o.Context, min(4096, m.Spec.Context))
	conversation, err = reply.Start(ctx, m, reply.Options{System: o.System, Context: tokens})
	return nil, err
}

// say takes a text, options, and a function of a piece and of a callback, which is told whether to go on.
func say(arguments []js.Value) (any, error) {
	var o struct {
		sample.Plain
		MaxTokens         int
		Stop              []string
		Raw, RawReasoning bool
	}
	if err := options(arguments[1], &o); err != nil {
		return nil, err
	}
	if err := usageerr.NotNegative("maxTokens", o.MaxTokens); err != nil {
		return nil, err
	}
	conversation.Sampling, conversation.MaxTokens, conversation.Stop = o.Settings(), o.MaxTokens, o.Stop
	conversation.RawReasoning = o.RawReasoning
	wanted := make(chan bool, 1)
	resume := js.FuncOf(func(_ js.Value, answer []js.Value) any {
		wanted <- answer[0].Bool()
		return nil
	})
	defer resume.Release()
	speak := conversation.Say
	if o.Raw {
		speak = conversation.Continue
	}
	_, err := speak(ctx, arguments[0].String(), func(piece reply.Piece) error {
		// An empty piece still lets the caller stop a model that reasons.
		arguments[2].Invoke(piece.Text, resume)
		if !<-wanted {
			return errStopped
		}
		return nil
	})
	return nil, err
}

func logits(arguments []js.Value) (any, error) {
	values, err := conversation.Logits(ctx, arguments[0].String())
	if err != nil {
		return nil, err
	}
	bytes := js.Global().Get("Uint8Array").New(4 * len(values))
	js.CopyBytesToJS(bytes, unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), 4*len(values)))
	return js.Global().Get("Float32Array").New(bytes.Get("buffer")), nil
}

func reset([]js.Value) (any, error) {
	conversation.Reset()
	return nil, nil
}
