package adapter

import (
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/storage/checkpoint"
)

// The roles of the tensors that are stored whole. Any other role is the name of an adapter's own
// parameter, such as "lora_A".
const (
	rolePlain = ""
	// roleBase is the base's own weight, inside one of PEFT's layers.
	roleBase = "base_layer"
	// roleCopy is a trained copy, which is used in place of the base's weight.
	roleCopy = "modules_to_save"
)

// place is the module that an adapter's parameter belongs to. Where target_parameters adapts several
// parameters of one module, each has a layer around that of the one before, and depth counts inwards.
type place struct {
	module string
	depth  int
}

// tensorName is a stored name, taken apart.
type tensorName struct {
	place
	role string
	// tensor is the name in the base of a tensor that is stored whole.
	tensor string
}

// parameterName matches the names of the adapters' own parameters.
var parameterName = regexp.MustCompile(`^((lora|hada|lokr|ia3|oft|vera|hira|trainable_tokens)_|ranknum$)`)

// parseName reads the names that save_pretrained writes, and those of a state dict, in which the
// adapter's name follows that of its parameter: MODULE.lora_A.default.weight.
func parseName(stored string, mlx bool) (name tensorName) {
	parts := strings.Split(stored, ".")
	for len(parts) > 2 && parts[0] == "base_model" && parts[1] == "model" {
		parts = parts[2:]
	}
	var path []string
	for len(parts) > 0 {
		part := parts[0]
		parts = parts[1:]
		switch {
		case part == "base_layer":
			name.role = roleBase
			name.depth++
		case part == "original_module" || part == "token_adapter":
			name.role = roleBase
		case part == "modules_to_save" || part == "ln_tuning_layers":
			name.role = roleCopy
			if len(parts) > 1 {
				parts = parts[1:] // the adapter's name
			}
		case parameterName.MatchString(part) || mlx && part == "m":
			name.module, name.role = strings.Join(path, "."), part
			if len(parts) > 0 && !slices.Contains([]string{"weight", "default"}, parts[len(parts)-1]) {
				name.role += leafOf(part, parts)
			}
			return name
		default:
			path = append(path, part)
		}
	}
	name.tensor = strings.Join(path, ".")
	return name
}

// leafOf returns what tells the tensors of one parameter apart, given the parts that follow its name.
func leafOf(parameter string, rest []string) string {
	last := rest[len(rest)-1]
	if last == "bias" || parameter == monteCarloSampler {
		return "." + last
	}
	return "" // it is the adapter's name
}

// Split takes apart the state dict of a model that PEFT has wrapped. It returns the base's tensors,
// under their usual names, and the adapter's. Any other checkpoint is all base.
func Split(tensors map[string]*checkpoint.Tensor) (base, own map[string]*checkpoint.Tensor, err error) {
	base, own = map[string]*checkpoint.Tensor{}, map[string]*checkpoint.Tensor{}
	for stored, t := range tensors {
		if role := parseName(stored, false).role; role == rolePlain || role == roleBase {
			base[stored] = t
		} else {
			own[stored] = t
		}
	}
	base, err = checkpoint.Rename(base, func(stored string) string { return parseName(stored, false).tensor })
	return base, own, err
}
