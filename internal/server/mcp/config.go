package mcp

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os/exec"
	"slices"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// listed is a server, in the form that most MCP clients' settings have.
type listed struct {
	// Type is "sse" for the older transport over HTTP. Otherwise Command or URL decides.
	Type    string
	Command string
	Args    []string
	Env     map[string]string
	URL     string
	Headers map[string]string
	// Folder is where the command runs.
	Folder string `json:"cwd"`
	// Clients' settings turn a server off in either way.
	Disabled bool
	Enabled  *bool
	// DisabledTools are not offered to the model. If there are EnabledTools, only those are.
	DisabledTools, ExcludeTools []string
	EnabledTools, IncludeTools  []string
}

func (l listed) off() bool { return l.Disabled || l.Enabled != nil && !*l.Enabled }

func (l listed) offers(tool string) bool {
	if slices.Contains(l.DisabledTools, tool) || slices.Contains(l.ExcludeTools, tool) {
		return false
	}
	all := l.EnabledTools == nil && l.IncludeTools == nil
	return all || slices.Contains(l.EnabledTools, tool) || slices.Contains(l.IncludeTools, tool)
}

// serverKeys are those that listed holds, and then those that cannot change what is started or offered.
var serverKeys = []string{
	"command", "args", "env", "url", "headers", "cwd", "type", "disabled", "enabled",
	"disabledTools", "excludeTools", "enabledTools", "includeTools",
	"name", "description", "autoApprove", "alwaysAllow", "trust", "timeout", "transportType",
}

// parseListed refuses a key that it does not know, since that might be meant to keep a tool from the model.
func parseListed(raw json.RawMessage) (l listed, err error) {
	var keys map[string]json.RawMessage
	if err := json.Unmarshal(raw, &keys); err != nil {
		return l, errors.New("it must be an object")
	}
	if err := pyjson.Unmarshal(raw, &l); err != nil || l.off() {
		return l, err
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if !slices.ContainsFunc(serverKeys, func(known string) bool { return strings.EqualFold(known, key) }) {
			return l, fmt.Errorf("zq does not know its setting %q: remove that", key)
		}
	}
	return l, nil
}

// RoundTrip adds the headers, but not after a redirect.
func (l listed) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	if r.Response == nil {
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
	if l.URL != "" && l.Type == "sse" {
		return nil, errors.New(`its "type" is sse, and zq speaks only streamable HTTP: give the URL for that`)
	}
	if l.URL != "" {
		return &sdk.StreamableClientTransport{Endpoint: l.URL, HTTPClient: &http.Client{Transport: l}}, nil
	}
	command := exec.Command(l.Command, l.Args...)
	command.Dir = l.Folder
	command.Env = slices.DeleteFunc(command.Environ(), func(entry string) bool { // these may hold the server's key
		return strings.HasPrefix(entry, "ZQ_") || strings.HasPrefix(entry, "ZEN_")
	})
	for name, value := range l.Env {
		command.Env = append(command.Env, name+"="+value)
	}
	return &sdk.CommandTransport{Command: command}, nil
}
