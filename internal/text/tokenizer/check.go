package tokenizer

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
)

// HardTexts are where split rules, normalizers, added tokens and byte fallbacks part ways.
var HardTexts = []string{
	"Hello, world!", " leading and trailing  ", "tabs\tand\r\nline ends\n\n\n", "      indented(x)  # note\n\t\treturn",
	"I'm sure THEY'LL say it's 'fine'", "1 22 333 4444 55555 3.14159 1,000,000 2026-01-31", "x86_64 a1b2c3 v2.10",
	"camelCaseHTTPServer snake_case kebab-case", "https://example.com/a?b=c&d=%20#e", "$5.00 <=> ~^|`+ ...!!! ?!",
	"naïve café Ærø straße İstanbul", "e\u0301 a\u030a \ufb01 \u2460", "你好，世界。こんにちは 안녕하세요",
	"Привет мир مرحبا שלום नमस्ते ไทย", "👩\u200d👩\u200d👧 🇫🇷 🙂🙂", "\u00a0\u2009\u200b\u3000\ufeff", "\x00\x01\x7f", code,
}

const code = "def main():\n    for x in range(300):\n        print(x)\n"

// CheckPrinting returns an error if the file's tokens do not turn back into text, here or in llama.cpp.
// llama.cpp goes by a token's type alone, where Piece makes up for the mistakes of converters.
func (t *Tokenizer) CheckPrinting() error {
	if _, ok := t.model.(*wordPiece); ok {
		return nil // such a model prints nothing
	}
	for id := range int32(len(t.tokens)) {
		token, kind := t.tokens[id], t.types[id]
		_, isByte := parseByteToken(token)
		asSpelled := kind == typeUserDefined || kind == typeNormal && isByte
		if asSpelled && !bytes.Equal(t.Piece(id), []byte(token)) {
			return fmt.Errorf("llama.cpp prints token %d as %q, not %q", id, token, t.Piece(id))
		}
	}
	ids, err := t.Encode(code, false)
	if err != nil {
		return err
	}
	// A vocabulary may lack characters, fold case, and add or swallow white space. It may not make up text.
	ids = slices.DeleteFunc(ids, func(id int32) bool { return id == lookup(t.roles, "unk") })
	text := t.Decode(ids)
	if strings.ContainsFunc(text, func(r rune) bool { return !strings.ContainsRune(code, r) }) {
		return fmt.Errorf("%q decodes to %q", code, text)
	}
	return nil
}
