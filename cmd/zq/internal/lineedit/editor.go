// Package lineedit reads the turns of a chat from a terminal. Editing and history are those of x/term. This
// adds what a chat needs: a paste of any length is a part of one turn, and Ctrl-C gives up only the line.
package lineedit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/term"
)

// maxTyped is x/term's limit on a line, past which it drops what is typed.
const maxTyped = 4096

var (
	// ErrCancelled is for Ctrl-C on a turn that has text.
	ErrCancelled = errors.New("the turn was given up")
	// ErrInterrupted is for Ctrl-C on a turn that has none.
	ErrInterrupted = errors.New("Ctrl-C was pressed") //nolint:staticcheck // that is the key's name
	// ErrTooLong is for a line that may have lost its end, and for a paste past the limit.
	ErrTooLong = errors.New("the turn is too long")
)

// Editor holds the history of one chat, in memory alone.
type Editor struct {
	in, out  *os.File
	keyboard *keyboard
	terminal *term.Terminal
}

// New returns an editor for a terminal. A paste may have limit bytes.
func New(ctx context.Context, in, out *os.File, limit int) *Editor {
	e := &Editor{in: in, out: out, keyboard: newKeyboard(ctx, in, limit)}
	e.keyboard.waiting = e.fit
	e.terminal = term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{e.keyboard, out}, "")
	e.terminal.History = &history{}
	return e
}

// fit follows the window's size. The terminal of a CI job may have none.
func (e *Editor) fit() {
	if width, height, err := term.GetSize(int(e.out.Fd())); err == nil && width > 0 {
		_ = e.terminal.SetSize(width, height) // it fails only to draw
	}
}

// Read returns the next turn, or io.EOF for Ctrl-D. A backslash at the end of a line continues the turn.
// The terminal is in its usual mode again afterwards.
func (e *Editor) Read() (string, error) {
	usual, err := term.MakeRaw(int(e.in.Fd()))
	if err != nil {
		return "", err
	}
	defer func() { _ = term.Restore(int(e.in.Fd()), usual) }() // a terminal that is gone needs no mode
	e.terminal.SetBracketedPasteMode(true)
	defer e.terminal.SetBracketedPasteMode(false)
	e.fit()
	var lines []string
	for prompt := "> "; ; prompt = ". " {
		e.terminal.SetPrompt(prompt)
		line, err := e.terminal.ReadLine()
		cancelled, overflowed := e.keyboard.takeFlags()
		switch {
		case err != nil:
			_, _ = io.WriteString(e.out, "\r\n") // the cursor is after the prompt
			return "", err
		case cancelled && line == "" && lines == nil:
			return "", ErrInterrupted
		case cancelled:
			return "", ErrCancelled
		case overflowed:
			return "", fmt.Errorf("%w, since a paste has more than %d MiB", ErrTooLong, e.keyboard.limit>>20)
		case utf8.RuneCountInString(line) >= maxTyped:
			return "", fmt.Errorf("%w, since a typed line holds %d characters: paste it", ErrTooLong, maxTyped-1)
		}
		line, continued := strings.CutSuffix(line, `\`)
		lines = append(lines, line)
		if !continued {
			return e.keyboard.expand(strings.Join(lines, "\n")), nil
		}
	}
}

// history leaves out blank lines, and a line that repeats the one before.
type history struct{ lines []string }

func (h *history) Add(line string) {
	if strings.TrimSpace(line) != "" && (len(h.lines) == 0 || h.At(0) != line) {
		h.lines = append(h.lines, line)
	}
}

func (h *history) Len() int { return len(h.lines) }

func (h *history) At(age int) string { return h.lines[len(h.lines)-1-age] }
