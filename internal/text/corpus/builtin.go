package corpus

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/chat"
)

//go:embed text/calibration text/heldout
var builtinFiles embed.FS

// Calibration is the built-in, model-written text that zq calibrates on.
func Calibration() Text {
	return Text{name: "zq built-in calibration text", folder: "text/calibration"}
}

// HeldOut is a built-in text of the same kinds that shares no piece with Calibration.
func HeldOut() Text { return Text{name: "zq built-in held-out text", folder: "text/heldout"} }

// Digest returns the SHA-256 of a built-in text's files, end to end.
func (t Text) Digest() string {
	sum := sha256.New()
	files, _ := builtinFiles.ReadDir(t.folder) // they are in the program
	for _, file := range files {
		data, _ := builtinFiles.ReadFile(path.Join(t.folder, file.Name()))
		sum.Write(bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n")))
	}
	return fmt.Sprintf("%x", sum.Sum(nil))
}

// builtinPieces returns the pieces of all files in a folder, ordered by how far
// through its own file each one's middle lies. So any prefix holds about the same
// share of every file.
func builtinPieces(folder string) ([]piece, error) {
	files, err := builtinFiles.ReadDir(folder)
	if err != nil {
		return nil, err
	}
	type placed struct {
		piece
		place float64
	}
	var all []placed
	for _, file := range files {
		name := path.Join(folder, file.Name())
		data, err := builtinFiles.ReadFile(name)
		if err != nil {
			return nil, err
		}
		// A checkout on Windows may have changed the line ends.
		text := strings.ReplaceAll(string(data), "\r\n", "\n")
		rows, separator := path.Ext(name) == ".jsonl", "\n%%\n"
		if rows {
			separator = "\n"
		}
		at := 0
		for part := range strings.SplitSeq(text, separator) {
			p := placed{piece{text: strings.Trim(part, "\n")}, float64(2*at+len(part)) / float64(len(text))}
			at += len(part) + len(separator)
			if p.text == "" {
				continue
			}
			if rows {
				p.piece, err = parseRow(Unquote(part))
				if err != nil {
					return nil, fmt.Errorf("%s: %w", name, err)
				}
			}
			all = append(all, p)
		}
	}
	slices.SortStableFunc(all, func(a, b placed) int { return cmp.Compare(a.place, b.place) })
	pieces := make([]piece, len(all))
	for i, p := range all {
		pieces[i] = p.piece
	}
	return pieces, nil
}

// builtinTokens tokenizes a built-in text, with a blank line between texts. A
// conversation that no template takes is written out as text.
func builtinTokens(folder string, o Options) ([]int32, error) {
	pieces, err := builtinPieces(folder)
	if err != nil {
		return nil, err
	}
	j, template := newJoiner(o.Tokenizer, false), o.Template
	var ids []int32
	for _, p := range pieces {
		if p.request != nil && template != nil {
			conversation, err := template.Tokens(*p.request)
			if err == nil {
				ids, err = j.chat(ids, conversation)
				if err != nil {
					return nil, err
				}
				continue
			}
			if errors.Is(err, chat.ErrRunaway) {
				o.Progress.Warnf("%v; the built-in conversations are read as plain text", err)
				template = nil
			}
		}
		if p.request != nil {
			p.text, err = transcript(p.request)
			if err != nil {
				return nil, err
			}
		}
		ids, err = j.text(ids, []byte(p.text+"\n\n"))
		if err != nil {
			return nil, err
		}
	}
	return j.flush(ids)
}

// transcript writes a conversation as lines of "role: text", with tools and calls as JSON.
func transcript(request *chat.Request) (string, error) {
	var lines []string
	add := func(label, text string, value any) error {
		if value != nil {
			encoded, err := pyjson.Dump(value, pyjson.Style{})
			if err != nil {
				return err
			}
			text = strings.TrimSpace(text + " " + encoded)
		}
		lines = append(lines, label+": "+text)
		return nil
	}
	var err error
	if request.Tools != nil {
		err = add("tools", "", request.Tools)
	}
	for _, m := range request.Messages {
		err = errors.Join(err, add(m.Role, m.Content, m.Raw.Get("tool_calls")))
	}
	return strings.Join(lines, "\n"), err
}
