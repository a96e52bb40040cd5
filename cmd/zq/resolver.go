package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/pelletier/go-toml/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxConfigBytes = 1 << 20

// resolver fills in each flag that the command line left out: from ZQ_NAME, then
// ZEN_NAME, then the command's table in the --config file, then that file's top level.
type resolver struct {
	getenv func(string) string
	// config has the keys "flag" and "command.flag". It is nil until first needed.
	config map[string]any
	// err is a fault in the file. It is kept from kong, which would blame a flag.
	err error
}

// Validate is part of kong.Resolver.
func (*resolver) Validate(*kong.Application) error { return nil }

// Resolve is part of kong.Resolver.
func (r *resolver) Resolve(parsed *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
	hasArgument := slices.ContainsFunc(parsed.Path, func(p *kong.Path) bool { return p.Positional != nil })
	if flag.Name == "help" || flag.Name == "model" && hasArgument {
		return nil, nil
	}
	if value := r.variable(flag.Name); value != "" {
		return value, nil
	}
	if r.config == nil {
		r.config = map[string]any{}
		r.err = r.load(parsed)
	}
	if command := parsed.Selected(); command != nil {
		if value, ok := r.config[command.Name+"."+flag.Name]; ok {
			return value, nil
		}
	}
	return r.config[flag.Name], nil
}

func (r *resolver) variable(flag string) string {
	name := strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
	if value := r.getenv("ZQ_" + name); value != "" {
		return value
	}
	return r.getenv("ZEN_" + name)
}

func (r *resolver) load(parsed *kong.Context) error {
	path := r.variable("config")
	for _, given := range parsed.Path {
		if given.Flag != nil && given.Flag.Name == "config" && !given.Resolved {
			path, _ = parsed.FlagValue(given.Flag).(string)
		}
	}
	if path == "" {
		return nil
	}
	values, err := readTOML(path)
	if err == nil {
		err = r.add("", values, knownKeys(parsed.Model.Node))
	}
	if err != nil {
		return fmt.Errorf("--config %s: %w", path, err)
	}
	return nil
}

func readTOML(path string) (map[string]any, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // it was only read
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxConfigBytes+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxConfigBytes {
		return nil, fmt.Errorf("it is larger than %d bytes, so it is not a settings file", maxConfigBytes)
	}
	var values map[string]any
	err = toml.NewDecoder(bytes.NewReader(text)).Decode(&values)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := syntax.Position()
		return nil, fmt.Errorf("line %d: %w", line, err)
	}
	return values, err
}

func knownKeys(root *kong.Node) map[string]bool {
	known := map[string]bool{}
	for _, command := range root.Children {
		known[command.Name+"."] = true
		for _, flag := range slices.Concat(root.Flags, command.Flags) {
			known[flag.Name], known[command.Name+"."+flag.Name] = true, true
		}
	}
	return known
}

// add stores a table's values in the form that kong parses. A misspelt key is an
// error, or a gate could be left out unnoticed.
func (r *resolver) add(prefix string, table map[string]any, known map[string]bool) error {
	for _, spelling := range slices.Sorted(maps.Keys(table)) {
		key := prefix + strings.ReplaceAll(strings.ToLower(spelling), "_", "-")
		inner, isTable := table[spelling].(map[string]any)
		if isTable {
			key += "."
		}
		if _, twice := r.config[key]; twice {
			return fmt.Errorf("%q is set twice, in two spellings: keep one", key)
		}
		if !known[key] {
			return fmt.Errorf("%q is no flag or command of zq: correct it or take it out", prefix+spelling)
		}
		if isTable {
			if err := r.add(key, inner, known); err != nil {
				return err
			}
		} else if list, ok := table[spelling].([]any); ok {
			r.config[key] = list
		} else {
			r.config[key] = fmt.Sprint(table[spelling])
		}
	}
	return nil
}
