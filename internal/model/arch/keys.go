package arch

import (
	"cmp"
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/graph"
)

// GGUF keys, each of which follows the architecture's name and a dot.
const (
	keyLayers          = "block_count"
	keyContext         = "context_length"
	keyWidth           = "embedding_length"
	keyFeedForward     = "feed_forward_length"
	keyVocabulary      = "vocab_size"
	keyExperts         = "expert_count"
	keyPooling         = "pooling_type"
	keyLabels          = "classifier.output_labels"
	keyWindow          = "attention.sliding_window"
	keyWindowPattern   = "attention.sliding_window_pattern"
	keySlidingRopeBase = "rope.freq_base_swa"
	keyHeads           = "attention.head_count"
	keyKVHeads         = "attention.head_count_kv"
	keyKeyWidth        = "attention.key_length"
	keyValueWidth      = "attention.value_length"
	keyCausal          = "attention.causal"
	keyRopeWidth       = "rope.dimension_count"
	keyRopeBase        = "rope.freq_base"
	keyOldRopeFactor   = "rope.scale_linear"
	keyRopeType        = "rope.scaling.type"
	keyRopeFactor      = "rope.scaling.factor"
	keyRopeGain        = "rope.scaling.attn_factor"
	keyOriginalContext = "rope.scaling.original_context_length"
	keyBetaFast        = "rope.scaling.yarn_beta_fast"
	keyBetaSlow        = "rope.scaling.yarn_beta_slow"
	keyTruncate        = "rope.scaling.yarn_truncate"
	keyYaRNMagnitude   = "rope.scaling.yarn_attn_factor"
)

func (a *architecture) epsilonKey() string {
	if a.layerNorm {
		return "attention.layer_norm_epsilon"
	}
	return "attention.layer_norm_rms_epsilon"
}

// WriteKeys sets the architecture's own keys. They depend on the values in a
// config, not on which of them it spells out.
func (s *Spec) WriteKeys(meta *gguf.Metadata) {
	a, _ := findArchitecture(s.Architecture) // a Spec is made from one
	set := func(key string, value any) { meta.Set(s.Architecture+"."+key, value) }
	set(keyLayers, uint32(s.Layers+s.DraftLayers))
	if s.DraftLayers > 0 {
		set(keyDraftLayers, uint32(s.DraftLayers))
	}
	set(keyContext, uint32(s.Context))
	set(keyWidth, uint32(s.Width))
	set(keyFeedForward, uint32(s.FeedForward))
	set(keyVocabulary, uint32(s.Vocabulary))
	set(keyHeads, uint32(s.Heads))
	set(keyKVHeads, uint32(s.KVHeads))
	set(keyKeyWidth, uint32(s.HeadWidth))
	set(keyValueWidth, uint32(cmp.Or(s.valueWidth, s.HeadWidth)))
	set(a.epsilonKey(), s.Epsilon)
	if s.Encoder {
		set(keyCausal, false)
	}
	if s.Pooling != NoPooling {
		set(keyPooling, uint32(s.Pooling))
	}
	if s.Labels != nil {
		set(keyLabels, s.Labels)
	}
	if s.Rope.Kind != graph.RopeNone {
		writeRopeKeys(s.Rope, set)
	}
	if a.keys != nil {
		a.keys(s, keyWriter{meta, s.Architecture + "."})
	}
	s.Window.writeKeys(meta)
}

func writeRopeKeys(r graph.Rope, set func(key string, value any)) {
	set(keyRopeWidth, uint32(r.Width))
	set(keyRopeBase, r.Base)
	if y := r.YaRN; y != nil {
		set(keyRopeType, "yarn")
		set(keyRopeFactor, r.Factor)
		set(keyOriginalContext, uint32(y.OriginalContext))
		if y.BetaFast != defaultBetaFast || y.BetaSlow != defaultBetaSlow {
			set(keyBetaFast, y.BetaFast)
			set(keyBetaSlow, y.BetaSlow)
		}
		if !y.Truncate {
			set(keyTruncate, false)
		}
	} else if r.Factor != 0 {
		set(keyRopeType, "linear")
		set(keyRopeFactor, r.Factor)
	}
	if r.Gain != 0 && r.Gain != 1 {
		set(keyRopeGain, r.Gain)
	}
}

// PoolingOf returns a model's Pooling, without checking the rest.
func PoolingOf(meta *gguf.Metadata) Pooling {
	name, _ := meta.String("general.architecture")
	pooling, _ := meta.Int(name + "." + keyPooling)
	if a, _ := findArchitecture(name); a != nil && pooling == 0 {
		return a.fixed.Pooling
	} else if pooling == 0 && isEncoder(meta, name) {
		return Mean
	}
	return Pooling(pooling)
}

// readKeys is the inverse of WriteKeys, with llama.cpp's defaults.
func (s *Spec) readKeys(a *architecture, k *keyReader) error {
	meta := k.meta
	causal, stated := meta.Bool(k.take(keyCausal))
	if stated && causal == s.Encoder {
		return fmt.Errorf("%s%s = %t is %w", k.prefix, keyCausal, causal, ErrUnsupported)
	}
	k.layerKeys = a.layerKeys
	if a.draftTensor != "" || s.draftAlone {
		k.count(keyDraftLayers, &s.DraftLayers, 0)
	}
	s.Layers = k.size(keyLayers, 0) - s.DraftLayers
	if s.DraftLayers > 1 || s.Layers < 1 || s.draftAlone && s.DraftLayers == 0 {
		return cmp.Or(k.err, fmt.Errorf("%d MTP layers after %d others are %w",
			s.DraftLayers, s.Layers, ErrUnsupported))
	}
	s.Context = k.size(keyContext, 0)
	s.Width = k.size(keyWidth, 0)
	expertWidth, _ := meta.Int(k.prefix + "expert_feed_forward_length") // a model with only experts may have no other
	s.FeedForward = k.size(keyFeedForward, min(expertWidth, maxSize))
	s.Heads = k.size(keyHeads, 0)
	s.KVHeads = k.size(keyKVHeads, s.Heads)
	s.HeadWidth = k.size(keyKeyWidth, s.Width/s.Heads)
	s.Epsilon = k.number(a.epsilonKey())
	if s.Epsilon == 0 {
		k.fail(fmt.Errorf("key %s%s is missing or 0: convert the model again", k.prefix, a.epsilonKey()))
	}
	if s.Rope.Kind != graph.RopeNone {
		s.readRopeKeys(k)
	}
	if a.keys != nil {
		a.keys(s, k)
	}
	width := k.size(keyValueWidth, s.Width/s.Heads)
	if width != cmp.Or(s.valueWidth, s.HeadWidth) {
		k.fail(fmt.Errorf("keys of width %d with values of width %d are %w", s.HeadWidth, width, ErrUnsupported))
	}
	experts, _ := meta.Int(k.take(keyExperts))
	if experts != s.Experts.Count {
		k.fail(fmt.Errorf("running a %s model with %d experts is %w", s.Architecture, experts, ErrUnsupported))
	}
	pooling := 0
	k.count(keyPooling, &pooling, 0)
	if pooling > int(Rank) {
		k.fail(fmt.Errorf("%s%s %d is %w", k.prefix, keyPooling, pooling, ErrUnsupported))
	}
	s.Pooling = cmp.Or(Pooling(pooling), s.Pooling)
	s.Labels, _ = meta.Strings(k.take(keyLabels))
	if a.mayUseWindow {
		s.readWindow(k)
	}
	return k.err
}

func (s *Spec) readRopeKeys(k *keyReader) {
	r := &s.Rope
	r.Width = k.size(keyRopeWidth, s.HeadWidth)
	r.Base = cmp.Or(k.number(keyRopeBase), defaultRopeBase)
	r.Factor = cmp.Or(k.number(keyRopeFactor), k.number(keyOldRopeFactor))
	r.Gain = k.number(keyRopeGain)
	switch kind, _ := k.meta.String(k.take(keyRopeType)); kind {
	case "", "linear":
	case "none":
		r.Factor = 0
	case "yarn":
		truncate, stated := k.meta.Bool(k.take(keyTruncate))
		r.YaRN = &graph.YaRN{
			OriginalContext: k.size(keyOriginalContext, s.Context),
			BetaFast:        cmp.Or(k.number(keyBetaFast), defaultBetaFast),
			BetaSlow:        cmp.Or(k.number(keyBetaSlow), defaultBetaSlow),
			Truncate:        truncate || !stated,
		}
		// llama.cpp's converter stores the config's attention_factor here.
		if magnitude := k.number(keyYaRNMagnitude); magnitude != 0 && r.Gain == 0 {
			r.Gain = float32(float64(magnitude) / graph.YaRNMagnitude(float64(r.Factor), 1))
		}
	default:
		k.fail(fmt.Errorf("rope scaling %.60q is %w: zq knows none, linear and yarn", kind, ErrUnsupported))
	}
}
