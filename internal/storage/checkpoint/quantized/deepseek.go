package quantized

import "regexp"

// deepSeekScale ends the name of a weight's scales in DeepSeek V4's own layout.
const deepSeekScale = ".scale"

// isStreamScale reports whether a name is that of a hyper-connection's scale, which belongs to no weight.
var isStreamScale = regexp.MustCompile(`(^|\.)(hc_(attn_|ffn_|head_)?|(attn|ffn)_hc\.)scale$`).MatchString

// readDeepSeek reads FP8 in tiles, or an expert in MXFP4, whose pairs of codes are stored as I8.
func readDeepSeek(m module) (*packed, error) {
	weight, scales := m.take(".weight"), m.take(deepSeekScale)
	if !is(weight, 2, "I8") {
		return m.scaledBytes(weight, scales, nil)
	}
	if !is(scales, 2, "U8", "F8_E8M0") || scales.Shape[0] != weight.Shape[0] ||
		scales.Shape[1]*microscaledGroup != 2*weight.Shape[1] {
		return nil, errShapes
	}
	return microscaled(weight, scales), nil
}
