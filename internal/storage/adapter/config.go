package adapter

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// ConfigName is the file that Parse reads.
const ConfigName = "adapter_config.json"

// maxLayers limits what layer_replication may make.
const maxLayers = 4096

const wayOut = "merge it with PEFT's merge_and_unload(), and give zq the model that results"

// Config is an adapter's settings.
type Config struct {
	// Base names the model that it was trained on, or is "".
	Base string
	// MLX says that mlx-lm saved it, not PEFT.
	MLX bool
	// Layers, if not nil, has the layer of the base that each layer of the fine-tune starts from.
	Layers []int

	method   *method
	settings settings
}

// settings has the keys whose values zq needs: PEFT's, and then MLX's.
type settings struct {
	Type          string   `json:"peft_type"`
	Version       string   `json:"peft_version"`
	Base          string   `json:"base_model_name_or_path"`
	ModulesToSave []string `json:"modules_to_save"`
	Parameters    []string `json:"target_parameters"`
	KeepsTied     bool     `json:"ensure_weight_tying"`
	Replication   [][]int  `json:"layer_replication"`

	Rank         *float64 `json:"r"`
	RankPattern  patterns `json:"rank_pattern"`
	LoRAAlpha    *float64 `json:"lora_alpha"`
	Alpha        *float64 `json:"alpha"`
	AlphaPattern patterns `json:"alpha_pattern"`
	RsLoRA       bool     `json:"use_rslora"`
	DoRA         bool     `json:"use_dora"`
	QALoRA       bool     `json:"use_qalora"`
	Start        any      `json:"init_lora_weights"`
	StartRank    float64  `json:"init_r"`

	Tokens     tokenIndices `json:"trainable_token_indices"`
	OnlyTokens tokenIndices `json:"token_indices"`

	BlockDiagonal *struct {
		A      []string `json:"target_modules_bd_a"`
		B      []string `json:"target_modules_bd_b"`
		Blocks int      `json:"nblocks"`
	} `json:"use_bdlora"`

	Constrained  bool    `json:"coft"`
	Epsilon      float64 `json:"eps"`
	Neumann      bool    `json:"use_cayley_neumann"`
	NeumannTerms int     `json:"num_cayley_neumann_terms"`

	Model        string `json:"model"`
	FineTuneType string `json:"fine_tune_type"`
	MLXLoRA      *struct {
		Scale *float64 `json:"scale"`
	} `json:"lora_parameters"`
}

// method is one peft_type.
type method struct {
	name string
	// keys are its own settings. Each is read above, shows in the saved tensors, or bears only on training.
	keys string
	// read turns a module's tensors into changes. It is nil for a method that has only whole tensors and rows.
	read func(module) error
}

// commonKeys describe the adapter, say which modules have tensors, or are read for every method. PEFT
// itself overrules fan_in_fan_out by the kind of each layer.
const commonKeys = `peft_type peft_version base_model_name_or_path revision task_type inference_mode auto_mapping
	target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias fan_in_fan_out init_weights
	unsloth_training_method`

const loRAKeys = `r lora_alpha rank_pattern alpha_pattern use_rslora use_dora lora_bias use_bdlora use_qalora
	qalora_group_size trainable_token_indices layer_replication target_parameters ensure_weight_tying modules_to_tie
	target_modules_to_tie lora_dropout init_lora_weights loftq_config eva_config corda_config astra_config
	lora_ga_config velora_config monteclora_config megatron_config megatron_core runtime_config merge_weights lora_dtype
	lorap_lr_ratio lorap_emb_lr`

const lyCORISKeys = `r alpha rank_pattern alpha_pattern rank_dropout module_dropout use_effective_conv2d`

const oftKeys = `r oft_block_size block_share coft eps use_cayley_neumann num_cayley_neumann_terms module_dropout`

var methods = []*method{
	{"LORA", loRAKeys, readLoRA},
	{"ADALORA", loRAKeys + " init_r target_r tinit tfinal deltaT beta1 beta2 orth_reg_weight total_step", readAdaLoRA},
	{"IA3", "feedforward_modules init_ia3_weights", readIA3},
	{"LOHA", lyCORISKeys, readLoHa},
	{"LOKR", lyCORISKeys + " decompose_both decompose_factor rank_dropout_scale", readLoKr},
	{"OFT", oftKeys, readOFT},
	{"VERA", "r projection_prng_key save_projection d_initial vera_dropout", readVeRA},
	{"HIRA", "r rank_pattern hira_dropout", readHiRA},
	{"LN_TUNING", "", nil},
	{"TRAINABLE_TOKENS", "token_indices", nil},
}

// inputTypes add to a model's input, or choose among adapters as it runs.
var inputTypes = strings.Fields(`PROMPT_TUNING MULTITASK_PROMPT_TUNING P_TUNING PREFIX_TUNING ADAPTION_PROMPT CPT
	CARTRIDGE POLY XLORA`)

const runIt = "so it is no fixed change to the weights: run it with PEFT"

// refusedKeys have the reason why zq cannot apply them.
var refusedKeys = map[string]string{
	"alora_invocation_tokens": "the adapter is switched on by tokens, " + runIt,
	"arrow_config":            "each token is routed among several adapters, " + runIt,
	"kasa_config":             "the adapter was trained on a base whose smallest singular values were cut: " + wayOut,
}

// plainStarts are the values of init_lora_weights that leave the base as it is.
var plainStarts = []string{"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}

// Parse reads an adapter_config.json. A setting that may change the result is applied or refused by name.
func Parse(data []byte) (*Config, error) {
	c := &Config{}
	s := &c.settings
	if err := pyjson.Unmarshal(data, s); err != nil {
		return nil, err
	}
	c.Base = cmp.Or(s.Base, s.Model)
	c.MLX = s.Type == "" && (s.MLXLoRA != nil || s.FineTuneType != "")
	if c.MLX { // its config is all the arguments of the training run
		c.method = &method{read: readMLX}
		return c, nil
	}
	if err := c.findMethod(); err != nil {
		return nil, err
	}
	if err := c.checkKeys(data); err != nil {
		return nil, err
	}
	if err := c.checkValues(); err != nil {
		return nil, err
	}
	return c, c.readLayers()
}

func (c *Config) findMethod() error {
	kind := strings.ToUpper(cmp.Or(c.settings.Type, "LORA"))
	var names []string
	for _, m := range methods {
		if m.name == kind {
			c.method = m
			return nil
		}
		names = append(names, m.name)
	}
	if slices.Contains(inputTypes, kind) {
		return fmt.Errorf("the adapter is of type %q, %s", kind, runIt)
	}
	return fmt.Errorf("the adapter is of type %.40q, and zq reads %s: %s", kind, strings.Join(names, ", "), wayOut)
}

func (c *Config) checkKeys(data []byte) error {
	document, err := pyjson.Parse(data)
	if err != nil {
		return err
	}
	object, _ := document.(pyjson.Object)
	known := strings.Fields(commonKeys + " " + c.method.keys)
	for _, member := range object {
		reason := refusedKeys[member.Key]
		switch {
		case member.Value == nil:
		case reason != "":
			return fmt.Errorf("%s is set: %s", member.Key, reason)
		case !slices.Contains(known, member.Key) && !isOff(member.Value):
			return fmt.Errorf("zq does not know the setting %.80q, which may change the result: "+
				"remove it if it bears only "+
				"on training, or else %s", member.Key, wayOut)
		}
	}
	return nil
}

// isOff reports whether a value is one that PEFT gives a feature that is not used. Each release adds
// such keys to every config that it saves.
func isOff(value any) bool {
	switch value := value.(type) {
	case pyjson.Object:
		return len(value) == 0
	case []any:
		return len(value) == 0
	}
	return value == false || value == ""
}

func (c *Config) checkValues() error {
	s := &c.settings
	if start, isName := s.Start.(string); isName && !slices.Contains(plainStarts, strings.ToLower(start)) {
		return fmt.Errorf("init_lora_weights is %.40q, so the adapter may have been trained on a changed base: "+
			"save it as "+
			"plain LoRA, with path_initial_model_for_weight_conversion, or %s", start, wayOut)
	}
	if s.Neumann && !c.savedSince(18) {
		return fmt.Errorf("use_cayley_neumann meant another series before PEFT 0.18: "+
			"with the version that trained it, %s", wayOut)
	}
	if s.Neumann && (s.NeumannTerms < 1 || s.NeumannTerms > maxNeumannTerms) {
		return fmt.Errorf("num_cayley_neumann_terms is %d, outside the limits of 1 and %d",
			s.NeumannTerms, maxNeumannTerms)
	}
	return nil
}

// savedSince reports whether PEFT 0.minor or a later one saved the adapter. The key came with 0.18.
func (c *Config) savedSince(minor int) bool {
	var version [2]int
	_, _ = fmt.Sscanf(c.settings.Version, "%d.%d", &version[0], &version[1]) // anything else counts as old
	return version[0] > 0 || version[1] >= minor
}

func (c *Config) readLayers() error {
	for _, span := range c.settings.Replication {
		if len(span) != 2 || span[0] < 0 || span[1] < span[0] {
			return errors.New("layer_replication is not a list of ranges of layers")
		}
		if span[1]-span[0] > maxLayers-len(c.Layers) {
			return fmt.Errorf("layer_replication makes more layers than the limit of %d", maxLayers)
		}
		for layer := span[0]; layer < span[1]; layer++ {
			c.Layers = append(c.Layers, layer)
		}
	}
	return nil
}

// alphaOf returns a module's alpha.
func (c *Config) alphaOf(module string) (float64, error) {
	alpha := c.settings.AlphaPattern.valueFor(module, cmp.Or(c.settings.LoRAAlpha, c.settings.Alpha))
	if alpha == nil {
		return 0, fmt.Errorf("have no scale, since %s lacks lora_alpha or alpha: restore that file", ConfigName)
	}
	return *alpha, nil
}

// checkRank refuses tensors of another rank than the config's, as PEFT does: its alpha is then in doubt too.
func (c *Config) checkRank(module string, rank int) error {
	stated := c.settings.RankPattern.valueFor(module, c.settings.Rank)
	if stated != nil && *stated != float64(rank) {
		return fmt.Errorf("have rank %d, but %s gives them %g: use the one that was saved with them",
			rank, ConfigName, *stated)
	}
	return nil
}
