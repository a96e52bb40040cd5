package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/nn"
)

// t5Table converts the encoder of T5 1.1 or of umT5, which has a table of relative positions in each layer.
func t5Table(c *config, biasInEachLayer bool) *Table {
	width, inner, layers := c.size("d_model", 512), c.size("d_ff", 1024), c.size("num_layers", 8)
	heads, headWidth := c.size("num_heads", 6), c.size("d_kv", 64)
	buckets, context := c.size("relative_attention_num_buckets", 32), c.size("n_positions", 512)
	epsilon := float32(c.positive("layer_norm_epsilon", 1e-6))
	if biasInEachLayer {
		c.requireText("feed_forward_proj", "gated-gelu")
	} else if c.text("feed_forward_proj", "relu") != "gated-gelu" {
		c.reject("feed_forward_proj", "gated-gelu, as in the encoders of video models")
	}
	if c.size("relative_attention_max_distance", 128) != 128 {
		c.reject("relative_attention_max_distance", "128, since no key of a GGUF says otherwise")
	}
	t := &Table{Architecture: T5Encoder, Vocabulary: c.size("vocab_size", 250112)}
	t.keys = func(k keyWriter) {
		k.exactly(keyContext, context)
		k.exactly(keyWidth, width)
		k.exactly(keyFeedForward, inner)
		k.exactly(keyLayers, layers)
		k.exactly(keyHeads, heads)
		k.exactly(keyKeyWidth, headWidth)
		k.exactly(keyValueWidth, headWidth)
		k.exactly("attention.relative_buckets_count", buckets)
		k.amount("attention.layer_norm_epsilon", &epsilon, 0)
		k.amount("attention.layer_norm_rms_epsilon", &epsilon, 0)
	}
	t.tensors = func(*matcher) ([]nn.Tensor, error) {
		const tied = "encoder.embed_tokens.weight"
		tensors := []nn.Tensor{
			listed(Embedding, []int{t.Vocabulary, width}, "shared.weight", tied),
			listed("", []int{t.Vocabulary, width}, tied),
		}
		tensors[1].Optional, tensors[1].LeftOut = true, true
		for layer := range min(layers, maxLayers) {
			add := func(name, module string, shape ...int) {
				tensors = append(tensors, listed(fmt.Sprintf("enc.blk.%d.%s.weight", layer, name), shape,
					fmt.Sprintf("encoder.block.%d.layer.%s.weight", layer, module)))
			}
			add("attn_norm", "0.layer_norm", width)
			for _, part := range []string{"q", "k", "v"} {
				add("attn_"+part, "0.SelfAttention."+part, heads*headWidth, width)
			}
			add("attn_o", "0.SelfAttention.o", width, heads*headWidth)
			if biasInEachLayer || layer == 0 {
				add("attn_rel_b", "0.SelfAttention.relative_attention_bias", buckets, heads)
				tensors[len(tensors)-1].Float32 = true
			}
			add("ffn_norm", "1.layer_norm", width)
			add("ffn_gate", "1.DenseReluDense.wi_0", inner, width)
			add("ffn_up", "1.DenseReluDense.wi_1", inner, width)
			add("ffn_down", "1.DenseReluDense.wo", width, inner)
		}
		return append(tensors, listed("enc.output_norm.weight", []int{width}, "encoder.final_layer_norm.weight")), nil
	}
	return t
}
