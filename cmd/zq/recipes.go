package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/pelletier/go-toml/v2"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/release"
)

// recipeTables are the settings file's [[release.recipe]] tables, or inline tables from the command line.
type recipeTables struct{ list []map[string]any }

// Decode is called by kong.
func (t *recipeTables) Decode(c *kong.DecodeContext) error {
	token := c.Scan.Pop()
	if token.IsEOL() {
		return errNoValue
	}
	items, isList := token.Value.([]any)
	if !isList {
		var inline struct{ Table any }
		err := toml.Unmarshal(fmt.Appendf(nil, "table = %v", token.Value), &inline)
		if err != nil {
			return fmt.Errorf(`write a TOML table, such as {name = "small", type = "Q3_K_M"}: %w`, err)
		}
		items = []any{inline.Table}
	}
	for _, item := range items {
		table, isTable := item.(map[string]any)
		if !isTable {
			return errors.New("each recipe must be a table, under a line [[release.recipe]]")
		}
		t.list = append(t.list, table)
	}
	return nil
}

// byteCounts is sizes between commas, or a list from the settings file.
type byteCounts struct{ list []int64 }

// Decode is called by kong.
func (b *byteCounts) Decode(c *kong.DecodeContext) error {
	token := c.Scan.Pop()
	if token.IsEOL() {
		return errNoValue
	}
	items, isList := token.Value.([]any)
	if !isList {
		items = []any{token.Value}
	}
	for _, item := range items {
		for text := range strings.SplitSeq(fmt.Sprint(item), ",") {
			var size byteCount
			if err := size.Decode(c.WithScanner(kong.Scan().PushTyped(text, kong.FlagValueToken))); err != nil {
				return err
			}
			b.list = append(b.list, int64(size))
		}
	}
	return nil
}

// recipeKeys are those that a recipe's table may have. Of measureFlags it may have only the gates.
type recipeKeys struct {
	Name, Type    string
	Fit           byteCount
	NoCalibration bool
	recipeFlags
	measureFlags
}

// recipes lays each table over the flags that the release has as a whole.
func (c *releaseCommand) recipes() (recipes []release.Recipe, err error) {
	for i, table := range c.Recipe.list {
		keys, err := c.readRecipe(table)
		gates, gateErr := keys.evaluation()
		if err := cmp.Or(err, gateErr); err != nil {
			return nil, usageerr.Errorf("recipe %s: %w", cmp.Or(keys.Name, keys.Type, fmt.Sprint(i+1)), err)
		}
		own := release.Recipe{
			Name: keys.Name, Fit: int64(keys.Fit), Quantization: keys.quantization(), Gates: release.GatesOf(gates),
		}
		own.Quantization.Type, own.Quantization.NoCalibration = keys.Type, keys.NoCalibration
		recipes = append(recipes, own)
	}
	return recipes, nil
}

func (c *releaseCommand) readRecipe(table map[string]any) (keys recipeKeys, err error) {
	parser, err := kong.New(&keys, append(valueRules(), kong.NoDefaultHelp())...)
	if err != nil {
		return keys, err
	}
	measuring, err := kong.New(&measureFlags{}, kong.NoDefaultHelp())
	if err != nil {
		return keys, err
	}
	flags := map[string]*kong.Flag{}
	for _, flag := range parser.Model.Flags {
		isGate := strings.HasPrefix(flag.Name, "max-") || strings.HasPrefix(flag.Name, "min-")
		if isGate || flagOf(measuring.Model.Node, "--"+flag.Name) == nil {
			flags[flag.Name] = flag
		}
	}
	keys.recipeFlags = c.recipeFlags
	keys.TensorType, keys.AllowTypes = nil, slices.Clone(c.AllowTypes)
	keys.Set, keys.OverrideKV = slices.Clone(c.Set), slices.Clone(c.OverrideKV)
	given := map[string]bool{}
	for _, spelling := range slices.Sorted(maps.Keys(table)) {
		key, value := strings.ReplaceAll(strings.ToLower(spelling), "_", "-"), table[spelling]
		switch {
		case flags[key] == nil:
			return keys, fmt.Errorf("%q is no setting of a recipe, which has %s", spelling,
				strings.Join(slices.Sorted(maps.Keys(flags)), ", "))
		case given[key]:
			return keys, fmt.Errorf("%q is set twice, in two spellings: keep one", key)
		}
		given[key] = true
		if _, isList := value.([]any); !isList {
			value = fmt.Sprint(value)
		}
		if err := flags[key].Parse(kong.Scan().PushTyped(value, kong.FlagValueToken), flags[key].Target); err != nil {
			return keys, err
		}
	}
	keys.TensorType = append(keys.TensorType, c.TensorType...) // the first that matches decides
	keys.dropContradicted(given)
	return keys, nil
}

// dropContradicted forgets those of the release's settings that the recipe's own take the place of.
func (k *recipeKeys) dropContradicted(given map[string]bool) {
	if given["size"] || given["bpw"] || given["target-kld"] || given["fit"] || given["plan"] {
		if !given["size"] {
			k.Size = 0
		}
		if !given["bpw"] {
			k.BPW = 0
		}
		if !given["target-kld"] {
			k.TargetKLD = 0
		}
	}
	if k.NoCalibration && !given["method"] {
		k.Method = "rtn"
	}
	isBest := strings.EqualFold(k.Method, "best") || strings.EqualFold(k.Method, "auto")
	if (given["method"] || k.NoCalibration) && !isBest && !given["effort"] {
		k.Effort = ""
	}
}
