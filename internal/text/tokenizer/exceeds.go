package tokenizer

import "unicode/utf8"

// Exceeds reports whether a text is sure to have more tokens than a limit. Its work grows with the limit and not with
// the text, so that a huge one can be refused cheaply. A text near the limit has to be encoded to tell.
func (t *Tokenizer) Exceeds(text string, limit int) bool {
	// The text is counted in windows. slack is far more than the tokens that a cut between two can add.
	const window, slack = 16 << 10, 256
	if len(text) <= limit {
		return false
	}
	for count := 0; len(text) > window; {
		end := window
		for end > window-utf8.UTFMax && !utf8.RuneStart(text[end]) {
			end--
		}
		ids, err := t.Encode(text[:end], true)
		if err != nil {
			return false
		}
		count += max(0, len(ids)-slack)
		if count > limit {
			return true
		}
		text = text[end:]
	}
	return false
}
