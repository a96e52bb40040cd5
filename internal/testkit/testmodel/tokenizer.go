package testmodel

import (
	"cmp"
	"path/filepath"
	"strings"
	"testing"
)

// The vocabulary: byte b has id b, then come the merges, then three special tokens.
const (
	EndOfText = 317 // <|endoftext|>
	TurnStart = 318 // <|im_start|>
	TurnEnd   = 319 // <|im_end|>, the end of sequence
	Tokens    = 320
)

// merges holds EndOfText-256 pairs, each with + between its halves. Ġ is a space.
const merges = `Ġ+t h+e Ġ+a i+n r+e Ġt+he o+n e+r Ġ+s a+t Ġ+w Ġ+o e+n Ġ+c i+t i+s a+n o+r e+s Ġ+b
	e+d Ġ+f in+g Ġ+p o+u Ġa+n a+l a+r Ġt+o Ġ+m Ġo+f Ġ+in Ġ+d Ġ+h Ġan+d i+c a+s l+e Ġt+h i+on
	o+m l+l en+t Ġ+n Ġ+l s+t Ġ+re v+e Ġ+e r+o l+y Ġb+e Ġ+g c+t i+d o+t u+t e+t Ġ+is u+s us+er`

const chatML = `{% for message in messages %}` +
	`{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}{% endfor %}` +
	`{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}`

func writeTokenizer(t testing.TB, dir string, o Options) {
	t.Helper()
	vocabulary := map[string]int{}
	// A byte that is no visible character is spelled as a letter from U+0100 on.
	standIn := rune(0x100)
	for b := range rune(256) {
		letter := b
		if b <= ' ' || b >= 0x7f && b <= 0xa0 || b == 0xad {
			letter = standIn
			standIn++
		}
		vocabulary[string(letter)] = int(b)
	}
	var pairs [][]string
	for i, merge := range strings.Fields(merges) {
		pairs = append(pairs, strings.Split(merge, "+"))
		vocabulary[strings.ReplaceAll(merge, "+", "")] = 256 + i
	}
	if len(vocabulary) != EndOfText {
		t.Fatalf("testmodel has %d ordinary tokens, want %d", len(vocabulary), EndOfText)
	}
	var added []map[string]any
	for i, content := range append([]string{"<|endoftext|>", "<|im_start|>", "<|im_end|>"}, o.Phrases...) {
		added = append(added, map[string]any{
			"id": EndOfText + i, "content": content, "special": i < 3,
			"single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
		})
	}
	byteLevel := map[string]any{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true}
	writeJSON(t, filepath.Join(dir, "tokenizer.json"), map[string]any{
		"version": "1.0", "added_tokens": added, "normalizer": nil,
		"pre_tokenizer": byteLevel, "post_processor": byteLevel, "decoder": byteLevel,
		"model": map[string]any{"type": "BPE", "vocab": vocabulary, "merges": pairs},
	})
	writeJSON(t, filepath.Join(dir, "tokenizer_config.json"), map[string]any{
		"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|endoftext|>", "eos_token": "<|im_end|>",
		"chat_template": cmp.Or(o.Template, chatML),
	})
}
