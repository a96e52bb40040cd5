package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/checkpoint"
	"github.com/zenlm/zq/internal/rows"
)

const adapterConfigName = "adapter_config.json"

// adapterWeights are PEFT's names, and MLX's.
var adapterWeights = []string{"adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"}

func isAdapterFile(name string) bool {
	return name == adapterConfigName || slices.Contains(adapterWeights, name)
}

func (f *folder) isAdapter() bool { return f.has(adapterConfigName) && !f.has(configName) }

// adapterConfig has the keys of PEFT, and then those of MLX.
type adapterConfig struct {
	Type         string             `json:"peft_type"`
	Base         string             `json:"base_model_name_or_path"`
	Alpha        *float64           `json:"lora_alpha"`
	AlphaPattern map[string]float64 `json:"alpha_pattern"`
	RootOfRank   bool               `json:"use_rslora"`
	Start        any                `json:"init_lora_weights"`
	Invocation   []any              `json:"alora_invocation_tokens"`
	Replication  []any              `json:"layer_replication"`

	Model      string `json:"model"`
	Parameters *struct {
		Scale *float64 `json:"scale"`
	} `json:"lora_parameters"`
}

// adapter is the changes to a model's tensors, by those tensors' names in a checkpoint.
type adapter struct {
	config       adapterConfig
	changes      map[string]*lowRank
	replacements map[string]*checkpoint.Tensor
	paths        []string
	close        func() error
}

// lowRank adds scale × b × a. For a stack of experts, a and b are stacks too.
type lowRank struct {
	a, b  rows.Matrix // [rank][inputs] and [outputs][rank]
	scale float32
	// lengths, in DoRA, is what each row of the sum is then brought to.
	lengths *checkpoint.Tensor
	shape   []int
}

func readAdapter(ctx context.Context, f *folder) (*adapter, error) {
	a := &adapter{changes: map[string]*lowRank{}, replacements: map[string]*checkpoint.Tensor{}}
	index := slices.IndexFunc(adapterWeights, f.has)
	if !f.has(adapterConfigName) || index < 0 {
		return nil, fmt.Errorf("%s is not an adapter: it needs %s and one of %s", f.label, adapterConfigName, strings.Join(adapterWeights, ", "))
	}
	if err := f.readJSON(ctx, adapterConfigName, &a.config); err != nil {
		return nil, err
	}
	if err := a.config.check(); err != nil {
		return nil, fmt.Errorf("%s: %w", f.path(adapterConfigName), err)
	}
	stored, err := f.openWeights(ctx, checkpoint.Single(f.dir, adapterWeights[index]), false)
	if err != nil {
		return nil, err
	}
	a.paths, a.close = append(f.used, stored.Paths...), stored.Close
	if err := a.gather(stored.Tensors); err != nil {
		return nil, errors.Join(err, stored.Close())
	}
	return a, nil
}

func (c *adapterConfig) check() error {
	start, _ := c.Start.(string)
	switch {
	case c.Type != "" && !strings.EqualFold(c.Type, "LORA"):
		return fmt.Errorf("the adapter is of type %.40q, and zq reads only LoRA: merge it with PEFT", c.Type)
	case c.Invocation != nil || c.Replication != nil:
		return errors.New("an adapter that is switched on by tokens, or that repeats layers, is no fixed change to the weights: zq cannot merge it")
	case regexp.MustCompile(`(?i)^(pissa|olora|corda|loftq|lora_ga)`).MatchString(start):
		return fmt.Errorf("the adapter was trained on a base that %.40q had changed: save it as plain LoRA, with path_initial_model_for_weight_conversion", start)
	}
	return nil
}

// adapterPart matches a name's end that tells its role. The second group is a bias or a weight that is stored whole.
var adapterPart = regexp.MustCompile(`\.(?:(lora_(?:embedding_)?[AB]|lora_magnitude_vector|lora_[ab]|m)(?:\.default)?(?:\.weight)?|(?:base_layer|modules_to_save(?:\.default)?)\.(weight|bias))$`)

func (a *adapter) gather(tensors map[string]*checkpoint.Tensor) error {
	modules := map[string]map[string]*checkpoint.Tensor{}
	for name, t := range tensors {
		match := adapterPart.FindStringSubmatch(name)
		switch {
		case match == nil:
			a.replacements[name] = t
		case match[2] != "":
			a.replacements[strings.TrimSuffix(name, match[0])+"."+match[2]] = t
		default:
			module := strings.TrimSuffix(name, match[0])
			if modules[module] == nil {
				modules[module] = map[string]*checkpoint.Tensor{}
			}
			modules[module][match[1]] = t
		}
	}
	for _, module := range slices.Sorted(maps.Keys(modules)) {
		change, err := a.pair(module, modules[module])
		if err != nil {
			return fmt.Errorf("the adapter's tensors for %.120q %w: save it again", module, err)
		}
		a.changes[module+".weight"] = change
	}
	if len(tensors) == 0 {
		return errors.New("the adapter has no tensors: save it again")
	}
	return nil
}

var errPair = errors.New("are not two matrices of one rank")

// pair brings a module's two matrices to one layout.
func (a *adapter) pair(module string, parts map[string]*checkpoint.Tensor) (*lowRank, error) {
	first, second := cmp.Or(parts["lora_A"], parts["lora_embedding_A"], parts["lora_a"]), cmp.Or(parts["lora_B"], parts["lora_embedding_B"], parts["lora_b"])
	if first == nil || second == nil || len(first.Shape) != len(second.Shape) || len(first.Shape) < 2 || len(first.Shape) > 3 {
		return nil, errPair
	}
	x, firstErr := first.Matrix()
	y, secondErr := second.Matrix()
	if err := cmp.Or(firstErr, secondErr); err != nil {
		return nil, fmt.Errorf("cannot be read (%w)", err)
	}
	l := &lowRank{a: x, b: y, lengths: cmp.Or(parts["lora_magnitude_vector"], parts["m"])}
	experts, isEmbedding := 1, strings.HasSuffix(module, "embed_tokens") || strings.HasSuffix(module, "wte")
	switch {
	case len(first.Shape) == 3:
		experts, l.shape = first.Shape[0], []int{second.Shape[0]}
	case parts["lora_embedding_A"] != nil:
		l.a, l.b = y.Transposed(), x.Transposed()
	case parts["lora_a"] != nil && isEmbedding:
		l.a, l.b = y, x
	case parts["lora_a"] != nil:
		l.a, l.b = x.Transposed(), y.Transposed()
	}
	if rank := l.b.Columns; rank == 0 || experts == 0 || l.a.Rows != experts*rank || l.shape != nil && l.shape[0] != experts {
		return nil, errPair
	}
	l.shape = append(l.shape, l.b.Rows/experts, l.a.Columns)
	if l.lengths != nil && (parts["lora_embedding_A"] != nil || !slices.Equal(l.lengths.Shape, []int{l.b.Rows})) {
		return nil, errors.New("have DoRA's lengths, but not one for each row")
	}
	scale, err := a.config.scale(module, l.b.Columns)
	l.scale = float32(scale)
	return l, err
}

func (c *adapterConfig) scale(module string, rank int) (float64, error) {
	if c.Type == "" && c.Parameters != nil && c.Parameters.Scale != nil {
		return *c.Parameters.Scale, nil
	}
	if c.Alpha == nil {
		return 0, fmt.Errorf("have no scale, since %s lacks lora_alpha", adapterConfigName)
	}
	alpha := *c.Alpha
	for _, pattern := range slices.Sorted(maps.Keys(c.AlphaPattern)) {
		matches, err := regexp.MatchString(`^(.*\.)?(`+pattern+`)$`, strings.TrimPrefix(module, "base_model.model."))
		if err != nil {
			return 0, fmt.Errorf("have an alpha_pattern that zq cannot read (%w)", err)
		}
		if matches {
			alpha = c.AlphaPattern[pattern]
		}
	}
	if c.RootOfRank {
		return alpha / math.Sqrt(float64(rank)), nil
	}
	return alpha / float64(rank), nil
}
