package decode

import "cmp"

// infill adds a prompt to fill in the middle, in the order prefix, suffix, middle. The client's texts are
// plain, since source code may well spell the markers.
func (b *promptBuilder) infill(p Prompt) {
	t := b.language.Tokenizer
	prefix, hasPrefix := t.Role("fim_pre")
	suffix, hasSuffix := t.Role("fim_suf")
	middle, hasMiddle := t.Role("fim_mid")
	if !hasPrefix || !hasSuffix || !hasMiddle {
		b.err = invalid("suffix", "the model has no tokens to fill in the middle, such as <|fim_prefix|>: "+
			"use a model for code, or send no suffix")
		return
	}
	if bos, added := t.BOS(); added && !p.NoBOS {
		b.add(bos)
	}
	b.files(p.Infill.Files)
	b.add(prefix)
	b.text(p.Infill.Prefix, false, false)
	b.text(p.Text, false, false)
	b.add(suffix)
	b.text(p.Infill.Suffix, false, false)
	b.add(middle)
}

// files adds those of a repository, with the headings that llama-server gives them.
func (b *promptBuilder) files(files []File) {
	if len(files) == 0 {
		return
	}
	t := b.language.Tokenizer
	heading := func(role, name string) bool {
		token, has := t.Role(role)
		if has {
			b.add(token)
			b.text(name+"\n", false, false)
		}
		return has
	}
	heading("fim_rep", "myproject")
	for _, file := range files {
		if !heading("fim_sep", cmp.Or(file.Name, "tmp")) {
			b.text("\n\n--- snippet ---\n\n", false, false)
		}
		b.text(file.Text, false, false)
	}
	heading("fim_sep", "filename")
}
