package mcp

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/server/host"
)

const (
	// patience is for a server's start, and for each call.
	patience       = time.Minute
	maxResultBytes = 16 << 10
)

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

// Connect starts or reaches the servers that a file lists, and returns their tools and a function that
// disconnects. There is no toolbox if all of them are turned off.
func Connect(ctx context.Context, path string, rounds int, log *slog.Logger) (*host.Toolbox, func(), error) {
	var file struct {
		Servers map[string]json.RawMessage `json:"mcpServers"`
	}
	if err := pyjson.ReadFile(path, &file); err != nil || len(file.Servers) == 0 {
		err = cmp.Or(err, errors.New("it has none"))
		return nil, nil, fmt.Errorf(`--mcp-config %s must be JSON that lists "mcpServers": %w`, path, err)
	}
	c := &client{remotes: map[string]remote{}, log: log}
	c.Run, c.Rounds = c.run, rounds
	for _, name := range slices.Sorted(maps.Keys(file.Servers)) {
		if err := c.add(ctx, name, file.Servers[name]); err != nil {
			c.close()
			return nil, nil, fmt.Errorf("the MCP server %q of %s cannot be used: %w", name, path, err)
		}
	}
	if c.Tools == nil {
		return nil, c.close, nil
	}
	return &c.Toolbox, c.close, nil
}

func (c *client) close() {
	for _, session := range c.sessions {
		_ = session.Close() // nothing more is wanted of it
	}
}

func (c *client) add(ctx context.Context, server string, raw json.RawMessage) error {
	l, err := parseListed(raw)
	if err != nil || l.off() {
		return err
	}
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
		if !l.offers(tool.Name) {
			continue
		}
		name := tool.Name
		if _, taken := c.remotes[name]; taken {
			name = server + "_" + name
		}
		text, _ := json.Marshal(tool.InputSchema) // it was parsed
		schema, _ := pyjson.Parse(text)
		c.remotes[name] = remote{session, tool.Name}
		c.Tools = append(c.Tools, parse.NewTool(name, tool.Description, schema))
	}
	return nil
}

func (c *client) run(ctx context.Context, call decode.Call) string {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	r := c.remotes[call.Name]
	params := &sdk.CallToolParams{Name: r.name, Arguments: json.RawMessage(call.Arguments)}
	result, err := r.session.CallTool(ctx, params)
	c.log.Info("tool", "name", call.Name, "failed", err != nil || result.IsError)
	if err != nil {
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
