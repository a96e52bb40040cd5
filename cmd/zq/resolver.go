package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/pelletier/go-toml/v2"

	"github.com/zenlm/zq/internal/text/corpus"
)

const maxConfigBytes = 1 << 20

// resolver fills in each flag that the command line left out: from ZQ_NAME, then
// ZEN_NAME, then the command's table in the --config file, then that file's top level.
type resolver struct {
	getenv func(string) string
	// config has the keys "flag" and "command.flag". It is nil until first needed.
	config map[string]any
	path   string
	// err is a fault in a variable or the file. It is kept from kong, which would blame a flag.
	err error
}

// Validate is part of kong.Resolver.
func (*resolver) Validate(*kong.Application) error { return nil }

// displaced lists, for a flag on the command line, the flags that it contradicts
// and that are therefore not filled in.
var displaced = map[string][]string{
	"merge":          {"model", "file", "ctx", "chunks", "shard", "no-special"},
	"no-calibration": {"imatrix", "calibration"},
	"imatrix":        {"no-calibration"},
	"calibration":    {"no-calibration", "imatrix"},
	"size":           {"bpw"},
	"bpw":            {"size"},
	"raw":            {"system"},
	"system":         {"raw"},
}

// Resolve is part of kong.Resolver.
func (r *resolver) Resolve(parsed *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
	if r.config == nil {
		r.config = map[string]any{}
		r.err = r.load(parsed)
	}
	displaces := func(given *kong.Path) bool {
		if given.Flag == nil {
			return given.Positional != nil && flag.Name == "model"
		}
		return parsed.FlagValue(given.Flag) != false && slices.Contains(displaced[given.Flag.Name], flag.Name)
	}
	if r.err != nil || flag.Name == "help" || slices.ContainsFunc(parsed.Path, displaces) {
		return nil, nil
	}
	value, origin := r.lookUp(parsed.Selected(), flag.Name)
	if value == nil {
		return nil, nil
	}
	// Parse the value here first, since kong's own message would not say where it came from.
	scratch := reflect.New(flag.Target.Type()).Elem()
	if err := flag.Parse(kong.Scan().PushTyped(value, kong.FlagValueToken), scratch); err != nil {
		r.err = fmt.Errorf("%s: %w", origin, err)
		return nil, nil
	}
	return value, nil
}

// lookUp returns a flag's value, or nil, and where it is set. command may be nil.
func (r *resolver) lookUp(command *kong.Node, flag string) (value any, origin string) {
	if text, name := r.variable(flag); text != "" {
		return text, name
	}
	if command != nil && r.config[command.Name+"."+flag] != nil {
		flag = command.Name + "." + flag
	}
	return r.config[flag], fmt.Sprintf("%q in %s", flag, r.path)
}

func (r *resolver) variable(flag string) (value, name string) {
	name = strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
	// Kubernetes sets ZQ_PORT to such a URL in every pod, once there is a service named zq.
	value = r.getenv("ZQ_" + name)
	if value != "" && !strings.HasPrefix(value, "tcp://") {
		return value, "ZQ_" + name
	}
	value = r.getenv("ZEN_" + name)
	if value != "" || flag != "host" && flag != "port" {
		return value, "ZEN_" + name
	}
	return r.getenv("ZEN_ENGINE_" + name), "ZEN_ENGINE_" + name
}

func (r *resolver) load(parsed *kong.Context) error {
	r.path, _ = r.variable("config")
	for _, given := range parsed.Path {
		if given.Flag != nil && given.Flag.Name == "config" && !given.Resolved {
			r.path, _ = parsed.FlagValue(given.Flag).(string)
		}
	}
	if r.path == "" {
		return nil
	}
	values, err := readTOML(r.path)
	if err == nil {
		err = r.add("", values, knownKeys(parsed.Model.Node))
	}
	if err != nil {
		return fmt.Errorf("--config %s: %w", r.path, err)
	}
	return nil
}

func readTOML(path string) (map[string]any, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // it was only read
	text, err := io.ReadAll(io.LimitReader(corpus.Decode(file, "the file"), maxConfigBytes+1))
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
		lines := strings.Split(string(text), "\n")
		// The quoted line shows what an editor hides, such as a no-break space.
		return nil, fmt.Errorf("line %d, %.80q: %w", line, lines[min(max(line, 1), len(lines))-1], err)
	}
	return values, err
}

func knownKeys(root *kong.Node) map[string]bool {
	known := map[string]bool{"models.": true, "cuda.": true, "mlx.": true}
	for _, command := range root.Children {
		known[command.Name+"."] = true
		for _, flag := range slices.Concat(root.Flags, command.Flags) {
			settable := flag.Name != "help" && flag.Name != "config"
			known[flag.Name], known[command.Name+"."+flag.Name] = settable, settable
		}
	}
	return known
}

// otherSpellings and ignoredKeys are the Zen engine's settings.
var (
	otherSpellings = map[string]string{
		"server":                      "serve",
		"models.cache-dir":            "cache-dir",
		"models.default-quantization": "serve.isq",
		"cuda.devices":                "device-map",
	}
	ignoredKeys = []string{"cuda.flash-attn", "mlx.enabled"}
)

// add stores a table's values in the form that kong parses. A misspelt key is an
// error, or a gate could be left out unnoticed.
func (r *resolver) add(prefix string, table map[string]any, known map[string]bool) error {
	for _, spelling := range slices.Sorted(maps.Keys(table)) {
		key := prefix + strings.ReplaceAll(strings.ToLower(spelling), "_", "-")
		key = cmp.Or(otherSpellings[key], key)
		if slices.Contains(ignoredKeys, key) {
			continue
		}
		inner, isTable := table[spelling].(map[string]any)
		if isTable {
			key += "."
		}
		if _, twice := r.config[key]; twice {
			return fmt.Errorf("%q is set twice, in two spellings: keep one", key)
		}
		if !known[key] {
			return fmt.Errorf("%q is no setting or command of zq: correct it or take it out", prefix+spelling)
		}
		if isTable {
			if err := r.add(key, inner, known); err != nil {
				return err
			}
		} else if list, ok := table[spelling].([]any); ok {
			for i, item := range list {
				if key == "device-map" { // whose GPUs are numbers
					list[i] = fmt.Sprint(item)
				}
			}
			r.config[key] = list
		} else {
			r.config[key] = fmt.Sprint(table[spelling])
		}
	}
	return nil
}
