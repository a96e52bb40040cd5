package checkpoint

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// wrapperNames are the attributes under which a training wrapper holds the module that it wraps.
// Each adds a part to the names of that module's tensors, at whatever depth the module lies.
var wrapperNames = map[string]bool{
	"_orig_mod":                  true, // torch.compile
	"module":                     true, // DataParallel, DDP and DeepSpeed
	"_fsdp_wrapped_module":       true, // FSDP
	"_fpw_module":                true, // FairScale's FSDP
	"_checkpoint_wrapped_module": true, // activation checkpointing and offloading
	"_forward_module":            true, // Lightning
	"_module":                    true, // Opacus
	"pretrained_model":           true, // TRL's models with a value head
}

// unwrap returns a tensor's name as it is without any training wrapper.
func unwrap(name string) string {
	parts := strings.Split(name, ".")
	last := parts[len(parts)-1]
	modules := slices.DeleteFunc(parts[:len(parts)-1], func(part string) bool { return wrapperNames[part] })
	return strings.Join(append(modules, last), ".")
}

// Rename returns the tensors under other names. Two that get one name are an error.
func Rename(tensors map[string]*Tensor, rename func(string) string) (map[string]*Tensor, error) {
	renamed := make(map[string]*Tensor, len(tensors))
	for _, old := range slices.Sorted(maps.Keys(tensors)) {
		name, t := rename(old), tensors[old]
		if other := renamed[name]; other != nil {
			return nil, fmt.Errorf("%s: tensors %.120q and %.120q are the same weight: remove one",
				t.Path, other.Name, t.Name)
		}
		renamed[name] = t
	}
	return renamed, nil
}
