package mix

import "github.com/zenlm/zq/gguf"

// iqMixes are the mixes of the IQ types. A name need not be that of its base.
var iqMixes = []Mix{
	smallest("IQ1_S", 24, gguf.IQ1_S, gguf.Q2_K, gguf.IQ2_XXS),
	smallest("IQ1_M", 31, gguf.IQ1_M, gguf.Q2_K, gguf.IQ2_XXS),
	smallest("IQ2_XXS", 19, gguf.IQ2_XXS, gguf.Q2_K, gguf.IQ2_XXS),
	smallest("IQ2_XS", 20, gguf.IQ2_XS, gguf.Q2_K, gguf.IQ2_XS),
	smallest("IQ2_S", 28, gguf.IQ2_XS, gguf.IQ3_S, gguf.IQ3_S),
	smallest("IQ2_M", 29, gguf.IQ2_S, gguf.IQ3_S, gguf.IQ3_S),
	{Name: "IQ3_XXS", FileType: 23, Base: gguf.IQ3_XXS, NeedsImportance: true, rules: []rule{
		give(head, gguf.Q5_K),
		give(head, gguf.Q8_0, oddRows),
		give(embedding, gguf.IQ3_S),
		give(query, gguf.IQ2_S),
		give(key, gguf.IQ2_S),
		give(value, gguf.IQ3_S, not(calibrated)),
		give(value, gguf.Q4_K, grouped),
		give(attentionOutput, gguf.IQ3_S, notFalcon),
		eightExpertsOutput,
		give(down, gguf.Q3_K, not(calibrated)),
		give(down, gguf.Q4_K, not(calibrated), firstPart(8)),
	}},
	{Name: "IQ3_XS", FileType: 22, Base: gguf.IQ3_S, NeedsImportance: true, rules: []rule{
		give(query, gguf.IQ3_XXS),
		give(key, gguf.IQ3_XXS),
		give(value, gguf.Q4_K, grouped),
		eightExpertsOutput,
		give(gate, gguf.IQ3_XXS, inner),
		give(up, gguf.IQ3_XXS, inner),
	}},
	{Name: "IQ3_S", FileType: 26, Base: gguf.IQ3_S, rules: []rule{
		give(value, gguf.Q4_K, grouped),
		eightExpertsOutput,
	}},
	{Name: "IQ3_M", FileType: 27, Base: gguf.IQ3_S, rules: []rule{
		give(value, gguf.Q4_K),
		give(attentionOutput, gguf.Q4_K, notFalcon),
		eightExpertsOutput,
		give(down, gguf.Q4_K, firstPart(8)),
		give(down, gguf.Q4_K, favoured, eightExperts),
	}},
	{Name: "IQ4_XS", FileType: 30, Base: gguf.IQ4_XS, rules: iq4Rules},
	{Name: "IQ4_NL", FileType: 25, Base: gguf.IQ4_NL, rules: iq4Rules},
}

var iq4Rules = []rule{
	give(value, gguf.Q5_K, grouped),
	eightExpertsOutput,
	give(down, gguf.Q5_K, not(calibrated), firstPart(8)),
}

// smallest makes a mix of under three bits. The tensors that suffer most are
// raised to a finer type.
func smallest(name string, fileType uint32, base, finer, output gguf.Type) Mix {
	return Mix{Name: name, FileType: fileType, Base: base, NeedsImportance: true, alone: true, rules: []rule{
		give(head, gguf.Q5_K),
		give(head, gguf.Q8_0, oddRows),
		give(head, gguf.Q8_0, falcon),
		give(embedding, finer),
		give(key, gguf.Q4_K, eightExperts),
		give(value, finer),
		give(value, gguf.Q4_K, grouped),
		give(value, gguf.Q4_K, manyExperts),
		give(attentionOutput, output),
		give(attentionOutput, gguf.Q5_K, eightExperts),
		give(down, finer, firstMatrices(8)),
	}}
}
