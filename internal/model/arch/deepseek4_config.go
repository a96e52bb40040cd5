package arch

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/model/graph"
)

const (
	maxWindow, maxIterations = 1 << 12, 1 << 8
	// maxRank bounds the ranks of attention, and the number of rows that an indexer chooses.
	maxRank = 1 << 16
)

func readDeepSeekV4(c *config, v *Conversion) {
	s, d := &v.Spec, own[deepSeek4Settings](&v.Spec)
	readSizes(c, v, Spec{Vocabulary: 129280, Layers: 43, Heads: 64, KVHeads: 1, HeadWidth: 512, Context: 1 << 20})
	c.requireText("hidden_act", "silu", "swish")
	c.requireText("scoring_func", "sqrtsoftplus")
	c.requireText("topk_method", "noaux_tc")
	c.requireFlag("norm_topk_prob", true)
	for _, key := range []string{"attention_bias", "mlp_bias", "tie_word_embeddings"} {
		c.requireFlag(key, false)
	}
	if c.size("hc_mult", graph.Streams) != graph.Streams {
		c.fail(fmt.Errorf("an hc_mult other than %d is %w", graph.Streams, ErrUnsupported))
	}
	readDeepSeekExperts(c.without("first_k_dense_replace"), s,
		Experts{Router: graph.Router{Count: 256, Used: 6, Scale: 1.5}, Shared: 1, FeedForward: 2048})
	s.Experts.Normalized, s.FeedForward = true, s.Experts.FeedForward
	s.Window = Window{Size: c.size("sliding_window", 128), Listed: true}
	d.queryRank = c.size("q_lora_rank", 1024)
	d.groups, d.outputRank = c.size("o_groups", 8), c.size("o_lora_rank", 1024)
	d.indexer = graph.Indexer{
		Heads: c.size("index_n_heads", 64), Width: c.size("index_head_dim", 128), TopK: c.size("index_topk", 512),
	}
	d.connections.Iterations = c.size("hc_sinkhorn_iters", 20)
	d.connections.Epsilon = float32(c.positive("hc_eps", 1e-6))
	d.limits = slices.Repeat([]float32{float32(c.positive("swiglu_limit", 10))}, min(s.Layers, maxLayers)+1)
	d.sharedLimits = d.limits
	d.ratios = append(readRatios(c, s), 0) // an MTP head's layer compresses nothing
	d.hashLayers = readHashLayers(c, s)
	readCompressRope(c, v)
}

func readRatios(c *config, s *Spec) []int32 {
	const indexed, heavy = "compressed_sparse_attention", "heavily_compressed_attention"
	rates := c.object("compress_rates")
	byKind := map[string]int{
		"sliding_attention": 0,
		indexed:             c.size("compress_rate_csa", rates.size(indexed, indexedRatio)),
		heavy:               c.size("compress_rate_hca", rates.size(heavy, heavyRatio)),
	}
	if byKind[indexed] != indexedRatio || byKind[heavy] != heavyRatio {
		c.fail(fmt.Errorf("compress_rates other than %d and %d are %w", indexedRatio, heavyRatio, ErrUnsupported))
	}
	key, listed := "compress_ratios", lookup[[]any](c, "compress_ratios", nil, "a list")
	if kinds := c.texts("layer_types"); kinds != nil {
		key, listed = "layer_types", make([]any, len(kinds))
		for layer, kind := range kinds {
			if ratio, known := byKind[kind]; known {
				listed[layer] = float64(ratio)
			}
		}
	}
	ratios := make([]int32, min(s.Layers, maxLayers))
	for layer := range ratios {
		switch {
		case listed == nil && layer > 2 && layer%2 == 1:
			ratios[layer] = indexedRatio
		case listed == nil:
			ratios[layer] = heavyRatio
		case layer < len(listed) && slices.Contains([]any{0.0, 4.0, 128.0}, listed[layer]):
			ratios[layer] = int32(listed[layer].(float64))
		default:
			c.reject(key, fmt.Sprintf("a list that gives each of %d layers the ratio 0, 4 or 128", s.Layers))
		}
	}
	return ratios
}

func readHashLayers(c *config, s *Spec) int {
	kinds := c.texts("mlp_layer_types")
	if kinds == nil {
		return min(c.count("num_hash_layers", 3), s.Layers)
	}
	count := len(slices.DeleteFunc(slices.Clone(kinds), func(kind string) bool { return kind != "hash_moe" }))
	if len(kinds) != s.Layers || slices.ContainsFunc(kinds[count:], func(kind string) bool { return kind != "moe" }) {
		c.fail(fmt.Errorf("mlp_layer_types are %w unless they are hash_moe and then moe, for each of %d layers",
			ErrUnsupported, s.Layers))
	}
	return count
}

// readCompressRope gives the Spec the scaling of the layers that compress, and the base of the others, as GGUF does.
// transformers saves the two apart, as "compress" and "main".
func readCompressRope(c *config, v *Conversion) {
	s, d, p := &v.Spec, own[deepSeek4Settings](&v.Spec), ropeSettings(c)
	base, compressBase := c.positive("rope_theta", defaultRopeBase), c.positive("compress_rope_theta", 160000)
	rotated := c.size("qk_rope_head_dim", s.HeadWidth/8)
	share := c.positive("partial_rotary_factor", float64(rotated)/float64(s.HeadWidth))
	if p.has("main") && p.has("compress") {
		main := p.object("main")
		main.requireText("rope_type", "default")
		p, base = p.object("compress"), main.positive("rope_theta", base)
		compressBase, share = p.positive("rope_theta", compressBase), p.positive("partial_rotary_factor", share)
		if main.positive("partial_rotary_factor", share) != share {
			c.fail(fmt.Errorf("a %spartial_rotary_factor of its own is %w", main.path, ErrUnsupported))
		}
	}
	if p.positive("attention_factor", 1) != 1 {
		c.fail(fmt.Errorf("an %sattention_factor other than 1 is %w for this architecture", p.path, ErrUnsupported))
	}
	own := &config{values: map[string]any{}, path: p.path, err: p.err}
	maps.Copy(own.values, p.values)
	own.values["partial_rotary_factor"], own.values["rope_theta"] = share, base
	readRope(c, own, v)
	s.Rope.Gain, d.ropeBase = 0, float32(compressBase)
}

func deepSeek4Keys(s *Spec, k keys) {
	const sqrtSoftplus = 4
	d := own[deepSeek4Settings](s)
	yarnBetaKeys(s, k)
	k.exactly("embedding_length_out", graph.Streams*s.Width)
	k.count(keyWindow, &s.Window.Size, 0)
	s.Window.Listed = true
	k.count("attention.q_lora_rank", &d.queryRank, 0)
	k.count("attention.output_group_count", &d.groups, 0)
	k.count("attention.output_lora_rank", &d.outputRank, 0)
	k.count("attention.indexer.head_count", &d.indexer.Heads, 0)
	k.count("attention.indexer.key_length", &d.indexer.Width, 0)
	k.count("attention.indexer.top_k", &d.indexer.TopK, 0)
	k.amount("attention.compress_rope_freq_base", &d.ropeBase, 0)
	k.blockNumbers("attention.compress_ratios", s, &d.ratios)
	k.exactly("hyper_connection.count", graph.Streams)
	k.count("hyper_connection.sinkhorn_iterations", &d.connections.Iterations, 0)
	k.amount("hyper_connection.epsilon", &d.connections.Epsilon, 0)
	expertKeys(s, k)
	k.count("expert_shared_count", &s.Experts.Shared, 0)
	expertWeightKeys(&s.Experts, k)
	k.exactly(keyGating, sqrtSoftplus)
	k.count("hash_layer_count", &d.hashLayers, 0)
	k.blockAmounts("swiglu_clamp_exp", s, &d.limits)
	if k.has("swiglu_clamp_shexp", true) {
		k.blockAmounts("swiglu_clamp_shexp", s, &d.sharedLimits)
	} else {
		d.sharedLimits = d.limits
	}
	k.passOver(keyDraftLayers) // a model's file may announce the head that lies in another
}

func checkDeepSeek4(s *Spec) error {
	d, r := own[deepSeek4Settings](s), s.Rope
	sizes := []int{d.queryRank, d.groups, d.outputRank, d.indexer.Heads, d.indexer.Width, d.indexer.TopK}
	isOther := func(ratio int32) bool { return ratio != 0 && ratio != indexedRatio && ratio != heavyRatio }
	switch {
	case slices.Min(sizes) < 1 || slices.Max(sizes) > maxRank || s.Heads%d.groups != 0 || s.KVHeads != 1:
		return fmt.Errorf("%d heads cannot share %d vectors in %d groups, with the ranks %d and %d and the indexer %+v",
			s.Heads, s.KVHeads, d.groups, d.queryRank, d.outputRank, d.indexer)
	case s.Window.Size < 1 || s.Window.Size > maxWindow:
		return fmt.Errorf("a window of %d tokens is outside the limits of 1 and %d", s.Window.Size, maxWindow)
	case d.connections.Iterations < 1 || d.connections.Iterations > maxIterations || d.connections.Epsilon == 0:
		return fmt.Errorf("hyper-connections need an epsilon above 0, and from 1 to %d Sinkhorn iterations",
			maxIterations)
	case slices.ContainsFunc(d.ratios, isOther) || slices.Max(d.ratios[:s.Layers]) == 0 ||
		s.draftAlone && d.ratios[s.Layers] != 0:
		return fmt.Errorf("the compression ratios %.80s are %w: each must be 0, 4 or 128, some above 0, "+
			"and that of an MTP head 0", fmt.Sprint(d.ratios), ErrUnsupported)
	case s.Experts.Count == 0 || s.Experts.Shared == 0 || d.hashLayers > s.Layers:
		return fmt.Errorf("%d experts and %d shared ones, with %d hash layers of %d, are %w",
			s.Experts.Count, s.Experts.Shared, d.hashLayers, s.Layers, ErrUnsupported)
	case d.ropeBase <= 1 || r.Width > d.indexer.Width:
		return fmt.Errorf("compressed rows cannot have the rope base %g, or rotate %d of an indexer's %d values",
			d.ropeBase, r.Width, d.indexer.Width)
	case r.Gain != 0 && math.Abs(float64(r.Gain/unitGain(r))-1) > 1e-6:
		return fmt.Errorf("a factor on the rope's magnitude is %w for this architecture", ErrUnsupported)
	}
	return nil
}
