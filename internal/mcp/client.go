package mcp

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/zenlm/zq/internal/host"
	"github.com/zenlm/zq/internal/pyjson"
)

const (
	// patience is for a server's start, and for each call.
	patience       = time.Minute
	maxResultBytes = 16 << 10
)

// listed is a server, in the form that most MCP clients' settings have.
type listed struct {
	Command string
	Args    []string
	Env     map[string]string
	URL     string
	Headers map[string]string
}

// RoundTrip adds the headers, but not after a redirect.
func (l listed) RoundTrip(r *http.Request) (*http.Response, error) {
	if r = r.Clone(r.Context()); r.Response == nil {
		for name, value := range l.Headers {
			r.Header.Set(name, value)
		}
	}
	return http.DefaultTransport.RoundTrip(r)
}

func (l listed) transport() (sdk.Transport, error) {
	if (l.Command == "") == (l.URL == "") {
		return nil, errors.New(`it needs either "command" or "url"`)
	}
	if l.URL != "" {
		return &sdk.StreamableClientTransport{Endpoint: l.URL, HTTPClient: &http.Client{Transport: l}}, nil
	}
	command := exec.Command(l.Command, l.Args...)
	command.Env = slices.DeleteFunc(command.Environ(), func(entry string) bool { // these may hold the server's key
		return strings.HasPrefix(entry, "ZQ_") || strings.HasPrefix(entry, "ZEN_")
	})
	for name, value := range l.Env {
		command.Env = append(command.Env, name+"="+value)
	}
	return &sdk.CommandTransport{Command: command}, nil
}

type remote struct {
	session *sdk.ClientSession
	name    string
}

type client struct {
	host.Toolbox
	sessions []*sdk.ClientSession
	remotes  map[string]remote
	log      *slog.Logger
}

// Connect starts or reaches the servers that a file lists, and returns their tools.
func Connect(ctx context.Context, path string, rounds int, log *slog.Logger) (box *host.Toolbox, disconnect func(), err error) {
	var file struct {
		Servers map[string]listed `json:"mcpServers"`
	}
	if err := pyjson.ReadFile(path, &file); err != nil || len(file.Servers) == 0 {
		return nil, nil, fmt.Errorf(`--mcp-config %s must be JSON that lists "mcpServers": %w`, path, cmp.Or(err, errors.New("it has none")))
	}
	c := &client{remotes: map[string]remote{}, log: log}
	c.Run, c.Rounds = c.run, rounds
	for _, name := range slices.Sorted(maps.Keys(file.Servers)) {
		if err := c.add(ctx, name, file.Servers[name]); err != nil {
			c.close()
			return nil, nil, fmt.Errorf("the MCP server %q of %s cannot be used: %w", name, path, err)
		}
	}
	return &c.Toolbox, c.close, nil
}

func (c *client) close() {
	for _, session := range c.sessions {
		_ = session.Close() // nothing more is wanted of it
	}
}

func (c *client) add(ctx context.Context, server string, l listed) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	transport, err := l.transport()
	if err != nil {
		return err
	}
	session, err := sdk.NewClient(self(), nil).Connect(ctx, transport, nil)
	if err != nil {
		return err
	}
	c.sessions = append(c.sessions, session)
	for tool, err := range session.Tools(ctx, nil) {
		if err != nil {
			return err
		}
		name := tool.Name
		if _, taken := c.remotes[name]; taken {
			name = server + "_" + name
		}
		text, _ := json.Marshal(tool.InputSchema) // it was parsed
		schema, _ := pyjson.Parse(text)
		c.remotes[name], c.Tools = remote{session, tool.Name}, append(c.Tools, host.NewTool(name, tool.Description, schema))
	}
	return nil
}

func (c *client) run(ctx context.Context, call host.Call) string {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	r := c.remotes[call.Name]
	result, err := r.session.CallTool(ctx, &sdk.CallToolParams{Name: r.name, Arguments: json.RawMessage(call.Arguments)})
	if c.log.Info("tool", "name", call.Name, "failed", err != nil || result.IsError); err != nil {
		return "The call failed: " + err.Error()
	}
	var texts []string
	for _, content := range result.Content {
		if text, ok := content.(*sdk.TextContent); ok {
			texts = append(texts, text.Text)
		}
	}
	text := strings.Join(texts, "\n")
	if len(text) > maxResultBytes {
		text = strings.ToValidUTF8(text[:maxResultBytes], "") + "\n[The rest is left out.]"
	}
	return text
}
