package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"

	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/engine/steering"
	"github.com/zenlm/zq/internal/measure/kernelbench"
	"github.com/zenlm/zq/internal/measure/loadtest"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/server/kvdisk"
	"github.com/zenlm/zq/internal/storage/deltafile"
	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/quantize"
	"github.com/zenlm/zq/quantize/delta"
	"github.com/zenlm/zq/release"
)

var update = flag.Bool("update", false, "add new commands, flags and JSON keys to "+releasedPath)

const releasedPath = "testdata/released.txt"

// resultTypes has what each command prints with --json.
var resultTypes = map[string]reflect.Type{
	"convert":        reflect.TypeFor[convert.Result](),
	"imatrix":        reflect.TypeFor[imatrix.Result](),
	"quantize":       reflect.TypeFor[quantize.Result](),
	"eval":           reflect.TypeFor[eval.Result](),
	"run":            reflect.TypeFor[reply.Reply](),
	"bench":          reflect.TypeFor[[]bench.Row](),
	"info":           reflect.TypeFor[inspect.Model](),
	"tokenize":       reflect.TypeFor[[]int32](),
	"split":          reflect.TypeFor[write.Written](),
	"merge":          reflect.TypeFor[write.Written](),
	"edit":           reflect.TypeFor[write.Written](),
	"pull":           reflect.TypeFor[pullResult](),
	"list":           reflect.TypeFor[[]hub.Stored](),
	"delete":         reflect.TypeFor[deleteResult](),
	"release":        reflect.TypeFor[release.Result](),
	"push":           reflect.TypeFor[release.PushResult](),
	"serve":          reflect.TypeFor[listening](),
	"mcp":            reflect.TypeFor[struct{}](),
	"cache":          reflect.TypeFor[[]kvdisk.Share](),
	"delta":          reflect.TypeFor[delta.Result](),
	"info DELTA":     reflect.TypeFor[deltafile.Summary](),
	"info --devices": reflect.TypeFor[[]inspect.Device](),
	"steer":          reflect.TypeFor[steering.Result](),
	"completion":     reflect.TypeFor[string](),
	"version":        reflect.TypeFor[versionResult](),
}

// kindOf names a type as a script sees it.
func kindOf(t reflect.Type) string {
	if t == reflect.TypeFor[time.Duration]() {
		return "duration"
	}
	if t == reflect.TypeFor[threadCounts]() {
		return "integer"
	}
	switch zero := reflect.Zero(t); {
	case t.Kind() == reflect.Pointer:
		return kindOf(t.Elem())
	case t.Kind() == reflect.Slice:
		return "list of " + kindOf(t.Elem())
	case zero.CanInt() || zero.CanUint():
		return "integer"
	case zero.CanFloat():
		return "number"
	case t.Kind() == reflect.Struct || t.Kind() == reflect.Map:
		return "object"
	}
	return t.Kind().String()
}

// flagLines has a line for each fact, so that a flag can gain a short form without losing a line.
func flagLines(command string, flags []*kong.Flag) (lines []string) {
	for _, f := range flags {
		name := command + " --" + f.Name
		lines = append(lines, fmt.Sprintf("%s takes %s, default %q", name, kindOf(f.Target.Type()), f.Default))
		if f.Short != 0 {
			lines = append(lines, fmt.Sprintf("%s is also -%c", name, f.Short))
		}
		if f.IsSlice() {
			lines = append(lines, fmt.Sprintf("%s splits at commas: %t", name, f.Tag.Sep == ','))
		}
	}
	return lines
}

// keyLines lists the keys within t, each with its path.
func keyLines(path string, t reflect.Type) (lines []string) {
	switch t.Kind() {
	case reflect.Pointer:
		return keyLines(path, t.Elem())
	case reflect.Slice:
		return keyLines(path+"[]", t.Elem())
	case reflect.Struct:
		for _, field := range reflect.VisibleFields(t) {
			name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
			if field.Anonymous && name == "" || !field.IsExported() || name == "-" {
				continue
			}
			key, kind := path+"."+cmp.Or(name, field.Name), kindOf(field.Type)
			if strings.Contains(options, "omit") {
				kind += " or absent"
			} else if field.Type.Kind() == reflect.Pointer {
				kind += " or null"
			}
			lines = slices.Concat(lines, []string{key + " is " + kind}, keyLines(key, field.Type))
		}
	}
	return lines
}

func surface(t *testing.T) []string {
	parser, err := process{}.parser(&commandLine{}, &resolver{}, func(int) {})
	testenv.Must(t, err)
	lines := flagLines("zq", parser.Model.Flags)
	lines = append(lines, keyLines("zq bench kernels prints ", reflect.TypeFor[kernelbench.Result]())...)
	lines = append(lines, keyLines("zq info A B prints ", reflect.TypeFor[inspect.Difference]())...)
	for name, kind := range map[string]reflect.Type{
		"bench serve": reflect.TypeFor[[]loadtest.Row](), "cache verify": reflect.TypeFor[kvdisk.Verification](),
		"cache prune":        reflect.TypeFor[kvdisk.Removed](),
		"run of an embedder": reflect.TypeFor[reply.Embedded](), "run of a ranker": reflect.TypeFor[reply.Ranked](),
	} {
		lines = append(lines, keyLines("zq "+name+" prints ", kind)...)
	}
	for _, command := range parser.Model.Children {
		name, result := "zq "+command.Name, resultTypes[command.Name]
		if result == nil {
			t.Fatalf("add what %s prints to resultTypes", name)
		}
		lines = slices.Concat(lines, []string{name + " prints " + kindOf(result)},
			flagLines(name, command.Flags), keyLines(name+" prints ", result))
		for i, argument := range command.Positional {
			lines = append(lines, fmt.Sprintf("%s argument %d takes %s, required: %t",
				name, i+1, kindOf(argument.Target.Type()), argument.Required))
		}
	}
	return lines
}

func TestReleasedFlagsAndKeysStay(t *testing.T) {
	data, err := os.ReadFile(releasedPath)
	testenv.Must(t, err)
	released := strings.FieldsFunc(string(data), func(r rune) bool { return r == '\n' || r == '\r' })
	current := surface(t)
	for _, line := range released {
		if !slices.Contains(current, line) {
			t.Errorf("this was released, and scripts depend on it, so bring it back: %s", line)
		}
	}
	for _, line := range current {
		if !slices.Contains(released, line) {
			released = append(released, line)
			if !*update {
				t.Errorf("this is new; if it can be kept for ever, "+
					"record it with \"go test ./cmd/zq -run Released -update\": %s", line)
			}
		}
	}
	if *update {
		slices.Sort(released)
		writeFile(t, releasedPath, strings.Join(released, "\n")+"\n")
	}
}
