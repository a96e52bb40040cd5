// Package mcp speaks the Model Context Protocol, through its official SDK: as a server
// whose tools are a host's models, and as a client that brings a host tools.
package mcp

import (
	"cmp"
	"context"
	"io"
	"net/http"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/zenlm/zq/internal/base/version"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

func self() *sdk.Implementation { return &sdk.Implementation{Name: "zq", Version: version.String()} }

type generation struct {
	Prompt      string   `json:"prompt" jsonschema:"the user's message"`
	System      string   `json:"system,omitempty" jsonschema:"a system prompt"`
	Model       string   `json:"model,omitempty" jsonschema:"a name from list_models; by default the first"`
	MaxTokens   uint16   `json:"max_tokens,omitempty" jsonschema:"the most tokens in the answer; by default 1024"`
	Temperature *float64 `json:"temperature,omitempty" jsonschema:"0 always takes the likeliest token"`
}

type generated struct {
	Text         string `json:"text"`
	FinishReason string `json:"finish_reason"`
}

type embedding struct {
	Texts []string `json:"texts"`
	Model string   `json:"model,omitempty" jsonschema:"an embedding model from list_models; by default the first"`

	Truncate bool `json:"truncate,omitempty" jsonschema:"cut a text that is longer than the model reads"`
}

type embedded struct {
	Embeddings [][]float32 `json:"embeddings"`
}

type listing struct {
	Models []string `json:"models"`
}

type tools struct{ host *host.Host }

func (t tools) generate(
	ctx context.Context,
	_ *sdk.CallToolRequest,
	in generation,
) (*sdk.CallToolResult, generated, error) {
	r := decode.Request{
		Model:     in.Model,
		MaxTokens: cmp.Or(int(in.MaxTokens), 1024),
		Sampling:  decode.Sampling{Temperature: in.Temperature},
		NoCalls:   true,
	}
	if in.System != "" {
		r.Messages = []decode.Message{{Role: "system", Content: in.System}}
	}
	r.Messages = append(r.Messages, decode.Message{Role: "user", Content: in.Prompt})
	stream, err := t.host.Generate(ctx, r)
	if err != nil {
		return nil, generated{}, err
	}
	defer stream.Close()
	answers, err := stream.Answers()
	if err != nil {
		return nil, generated{}, err
	}
	a := answers[0]
	result := &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: a.Content}}}
	return result, generated{a.Content, string(a.Finish)}, nil
}

func (t tools) embed(ctx context.Context, _ *sdk.CallToolRequest, in embedding) (*sdk.CallToolResult, embedded, error) {
	r := host.Embedding{Model: in.Model, Truncation: host.Truncation{Allowed: in.Truncate}}
	for _, text := range in.Texts {
		r.Texts = append(r.Texts, decode.Prompt{Text: text})
	}
	s, err := t.host.Embed(ctx, r)
	return nil, embedded{s.Values}, err
}

func (t tools) list(context.Context, *sdk.CallToolRequest, struct{}) (*sdk.CallToolResult, listing, error) {
	l := listing{[]string{}}
	for _, o := range t.host.Offers() {
		l.Models = append(l.Models, o.Name)
	}
	return nil, l, nil
}

func newServer(h *host.Host) *sdk.Server {
	server, t := sdk.NewServer(self(), nil), tools{h}
	tool := func(name, description string) *sdk.Tool {
		return &sdk.Tool{Name: name, Description: description, Annotations: &sdk.ToolAnnotations{ReadOnlyHint: true}}
	}
	sdk.AddTool(server, tool("generate", "Ask a local language model."), t.generate)
	sdk.AddTool(server, tool("embed", "Turn texts into vectors of length 1."), t.embed)
	sdk.AddTool(server, tool("list_models", "Name the local models."), t.list)
	return server
}

// Handler serves over HTTP. Its caller must check hosts, origins and keys.
func Handler(h *host.Host) http.Handler {
	server := newServer(h)
	return sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server },
		&sdk.StreamableHTTPOptions{Stateless: true, JSONResponse: true, DisableLocalhostProtection: true})
}

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }

// Serve talks to one client until it leaves.
func Serve(ctx context.Context, h *host.Host, in io.Reader, out io.Writer) error {
	err := newServer(h).Run(ctx, &sdk.IOTransport{Reader: io.NopCloser(in), Writer: unclosed{out}})
	if ctx.Err() != nil {
		return nil
	}
	return err
}
