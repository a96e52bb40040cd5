package adapter

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// maxExpressions limits the regular expressions among one setting's patterns, since each is tried on every module.
const maxExpressions = 1024

// patterns is a rank_pattern or an alpha_pattern. The first that matches a module's name counts.
type patterns []pattern

// pattern is a regular expression for the end of a module's name, from a dot on.
type pattern struct {
	key string
	// expression is nil for a key of only names and dots. EVA lists every module so.
	expression *regexp.Regexp
	value      float64
}

var plainKey = regexp.MustCompile(`^[\w.]+$`)

// UnmarshalJSON keeps the document's order.
func (p *patterns) UnmarshalJSON(data []byte) error {
	document, err := pyjson.Parse(data)
	if err != nil {
		return err
	}
	object, isObject := document.(pyjson.Object)
	if !isObject && document != nil {
		return fmt.Errorf("rank_pattern and alpha_pattern must be objects, not %.40s", data)
	}
	expressions := 0
	for _, member := range object {
		next := pattern{key: member.Key}
		switch value := member.Value.(type) {
		case int64:
			next.value = float64(value)
		case float64:
			next.value = value
		case []any: // AdaLoRA's record of the ranks that it kept, which its tensors show too
			continue
		default:
			return fmt.Errorf("the rank or alpha for %.80q is not a number", member.Key)
		}
		if !plainKey.MatchString(member.Key) {
			expressions++
			if expressions > maxExpressions {
				return fmt.Errorf("a rank_pattern or alpha_pattern is past the limit of %d regular expressions",
					maxExpressions)
			}
			next.expression, err = regexp.Compile(`^(.*\.)?(` + member.Key + `)$`)
			if err != nil {
				return fmt.Errorf("zq cannot read %.80q in rank_pattern or alpha_pattern (%w): "+
					"list the modules by name",
					member.Key, err)
			}
		}
		*p = append(*p, next)
	}
	return nil
}

// valueFor returns a module's value, or otherwise.
func (p patterns) valueFor(module string, otherwise *float64) *float64 {
	for i := range p {
		if p[i].matches(module) {
			return &p[i].value
		}
	}
	return otherwise
}

func (p *pattern) matches(module string) bool {
	if p.expression != nil {
		return p.expression.MatchString(module)
	}
	start := len(module) - len(p.key)
	if start < 0 || start > 0 && module[start-1] != '.' {
		return false
	}
	for i := range len(p.key) {
		if p.key[i] != '.' && p.key[i] != module[start+i] { // a dot matches anything
			return false
		}
	}
	return true
}

// tokenIndices has the trainable tokens by the end of a module's name. A plain list is for any module.
type tokenIndices map[string][]int

// UnmarshalJSON takes a list or an object of lists.
func (t *tokenIndices) UnmarshalJSON(data []byte) error {
	var list []int
	if json.Unmarshal(data, &list) == nil {
		*t = tokenIndices{"": list}
		return nil
	}
	if json.Unmarshal(data, (*map[string][]int)(t)) != nil {
		return errors.New("the trainable token indices are no list of whole numbers, nor an object of such lists")
	}
	return nil
}

// of returns a module's tokens. The longest name that fits counts.
func (t tokenIndices) of(module string) (indices []int) {
	longest := -1
	for end, list := range t {
		if strings.HasSuffix(module, end) && len(end) > longest {
			indices, longest = list, len(end)
		}
	}
	return indices
}
