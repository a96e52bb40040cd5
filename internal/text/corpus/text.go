package corpus

import (
	"os"

	"github.com/zenlm/zq/job"
)

// Text names a text: a file, a folder, a pipe, or one of the built-in ones.
type Text struct {
	name string
	// folder, if not empty, holds a built-in text; otherwise name is a path.
	folder string
	// literal keeps the spellings of control tokens as text.
	literal bool
	// anyRows reads JSON as rows even from a file that is named as plain text.
	anyRows bool
	// kept, if not nil, stands in for a pipe.
	kept content
}

// File is the text at a path, in any of the formats that docs/texts.md lists.
// Control tokens that it spells are parsed, as calibration wants.
func File(path string) Text { return Text{name: path} }

// Name returns the text's path, or the name of a built-in text.
func (t Text) Name() string { return t.name }

// Literal returns the text with the spellings of control tokens left as text, as llama-perplexity leaves them.
func (t Text) Literal() Text {
	t.literal = true
	return t
}

// Keep returns a text that can be read several times until release is called, even if it is a pipe.
func (t Text) Keep() (kept Text, release func(), err error) {
	nothing := func() {}
	if t.folder != "" || t.kept != nil {
		return t, nothing, nil
	}
	info, err := os.Stat(t.name)
	if err != nil || info.IsDir() || info.Mode().IsRegular() {
		return t, nothing, nil // a path that cannot be read is reported by the reading
	}
	t.kept, err = openContent(t.name)
	if err != nil {
		return Text{}, nil, err
	}
	return t, func() { _ = t.kept.Close() }, nil // it was only read
}

// paths returns the text's files, and warns of those in its folder that are left out.
func (t Text) paths(progress job.Progress) ([]string, error) {
	if t.kept != nil {
		return []string{t.name}, nil
	}
	found, err := list(t.name)
	if len(found.others) > 0 {
		progress.Warnf("%s has files that are not named as data and are not read, %d in all, such as %s",
			t.name, len(found.others), found.others[0])
	}
	return found.data, err
}
