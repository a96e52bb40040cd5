package model

// qwen3 is Qwen2 with a norm on each head of Q and K, and a head width that
// need not follow from the model's.
var qwen3 = architecture{
	name: "qwen3",
	families: []family{
		{"qwen3", []string{"Qwen3ForCausalLM", "Qwen3Model"}, func(c *config, v *Conversion) {
			readQwen(c, v, 128)
			// llama.cpp has no place for the output bias that this would add.
			c.requireFlag("attention_bias", false)
		}},
	},
	activation: SiLU,
	rope:       RopeHalves,
	prefix:     "model.",
	buffers:    rotaryBuffers,
	tensors:    decoder{headNorms: true}.tensors,
}
