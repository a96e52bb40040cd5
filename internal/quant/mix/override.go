package mix

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// Override gives a type to the quantizable tensors whose names match a pattern.
type Override struct {
	// Pattern may match anywhere in a name.
	Pattern *regexp.Regexp
	Type    gguf.Type
}

// ParseOverride reads REGEX=TYPE, the argument of --tensor-type. REGEX has Go's
// syntax, and TYPE is a tensor type in any letter case.
func ParseOverride(text string) (Override, error) {
	cut := strings.LastIndexByte(text, '=')
	if cut <= 0 {
		return Override{}, fmt.Errorf("--tensor-type %q is not REGEX=TYPE: write, for example, ffn_down=Q6_K", text)
	}
	pattern, err := regexp.Compile(text[:cut])
	if err != nil {
		return Override{}, fmt.Errorf("--tensor-type %q: %w", text, err)
	}
	name := strings.TrimSpace(text[cut+1:])
	t, err := gguf.ParseType(name)
	if err != nil {
		if m, err := Parse(name); err == nil {
			return Override{}, fmt.Errorf("--tensor-type %q: %s is a mix, not the type of one tensor: write %s",
				text, m.Name, m.Base)
		}
		return Override{}, fmt.Errorf("--tensor-type %q: unknown type %q: choose one of %s", text, name, typeNames())
	}
	o := Override{pattern, t}
	if err := o.checkType(); err != nil {
		return Override{}, err
	}
	return o, nil
}

// String returns the override as ParseOverride reads it.
func (o Override) String() string { return fmt.Sprintf("%s=%s", o.Pattern, o.Type) }

func (o Override) checkType() error {
	if slices.ContainsFunc(mixes, func(m Mix) bool { return m.Base == o.Type }) {
		return nil
	}
	return fmt.Errorf("--tensor-type %q: the type %s is not supported by this release: choose one of %s",
		o, o.Type, typeNames())
}

// check refuses an override that could have no effect, as it is most likely mistyped.
func (o Override) check(architecture string, tensors []gguf.TensorInfo) error {
	if o.Pattern == nil {
		return errors.New("a tensor type override has no pattern")
	}
	if err := o.checkType(); err != nil {
		return err
	}
	kept := ""
	for _, t := range tensors {
		if o.Pattern.MatchString(t.Name) {
			if Quantizable(architecture, t) {
				return nil
			}
			kept = t.Name
		}
	}
	if kept != "" {
		return fmt.Errorf("--tensor-type %q matches only tensors that are never quantized, such as %q: "+
			"change or remove it", o, kept)
	}
	return fmt.Errorf("--tensor-type %q matches no tensor: --dry-run without it lists their names", o)
}

// typeNames lists the tensor types that can be written.
func typeNames() string {
	var names []string
	for _, m := range mixes {
		if name := m.Base.String(); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ", ")
}
