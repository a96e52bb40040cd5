package lineedit

import (
	"flag"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/term"
	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // rapid has declared it
	m.Run()
}

// reads gives one piece at each read.
type reads []string

func (r *reads) Read(p []byte) (int, error) {
	if len(*r) == 0 {
		return 0, io.EOF
	}
	n := copy(p, (*r)[0])
	(*r)[0] = (*r)[0][n:]
	if (*r)[0] == "" {
		*r = (*r)[1:]
	}
	return n, nil
}

// turns returns the lines that x/term makes of some input, with "^C" after one that was given up.
func turns(t *testing.T, pieces ...string) (all []string) {
	k := newKeyboard(t.Context(), new(reads(pieces)), 1<<20)
	k.pause = time.Hour // the pieces come at once, however busy the machine
	terminal := term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{k, io.Discard}, "> ")
	for {
		line, err := terminal.ReadLine()
		if err != nil {
			return all
		}
		cancelled, overflowed := k.takeFlags()
		switch {
		case cancelled:
			line += "^C"
		case overflowed:
			line = "too long"
		}
		all = append(all, k.expand(line))
	}
}

func TestKeysAndPastesMakeTurns(t *testing.T) {
	long := strings.Repeat("x", 2*maxTyped)
	for _, c := range []struct{ pieces, want []string }{
		{[]string{"a", "\r", "b", "\r"}, []string{"a", "b"}},
		{[]string{"ac\x1b[Db\r", "\x1b[A", "d\r"}, []string{"abc", "abcd"}},
		{[]string{"ab\x03c\r"}, []string{"ab^C", "c"}},
		{[]string{"\xe4", "\xb8", "\xad", "\xff", "a", "\r"}, []string{"中?a"}},
		{[]string{"See ", pasteStart + "a\r\n\tb\x03\r" + pasteEnd, ".", "\r"}, []string{"See a\n\tb\x03\n."}},
		{[]string{pasteStart + "ab" + pasteEnd + "\x7fc\r"}, []string{"ac"}},
		{[]string{pasteStart + long + pasteEnd + "\r\x1b[A\r"}, []string{long, long}},
		{[]string{pasteStart + strings.Repeat(long, 200) + pasteEnd + "\ra\r"}, []string{"too long", "a"}},
		// A terminal without brackets.
		{[]string{"one\rtwo\r", "\rthree\r"}, []string{"one\ntwo\n\nthree"}},
		{[]string{long + "\r"}, []string{long}},
		{[]string{"one\r\ntwo\r\n/exit\r\n"}, []string{"one\ntwo", "/exit"}},
	} {
		name := slices.Clone(c.pieces)
		if got := turns(t, c.pieces...); !slices.Equal(got, c.want) {
			t.Errorf("%.60q gives %.60q, want %.60q", name, got, c.want)
		}
	}
}

func TestAPasteArrivesWholeHoweverItIsCut(t *testing.T) {
	bits := rapid.SampledFrom([]string{
		"a", " ", "\n", "\t", "中", "\ufffd", "\x1b[A", "\x04", "/exit", "[paste 1: 2 lines]\n",
	})
	rapid.Check(t, func(r *rapid.T) {
		text := strings.Join(rapid.SliceOf(bits).Draw(r, "text"), "")
		var pieces []string
		for rest := pasteStart + text + pasteEnd + "\r"; rest != ""; {
			length := rapid.IntRange(1, len(rest)).Draw(r, "length")
			pieces, rest = append(pieces, rest[:length]), rest[length:]
		}
		if got := turns(t, pieces...); len(got) != 1 || got[0] != text {
			r.Fatalf("got %q", got)
		}
	})
}

func FuzzKeyboard(f *testing.F) {
	f.Add("a\r\x1b[A\x03"+pasteStart[:3], pasteStart[3:]+"b\r\xff"+pasteEnd+"\r/exit\r")
	f.Fuzz(func(t *testing.T, first, second string) {
		if got := turns(t, first, second); len(got) > len(first)+len(second) {
			t.Errorf("got %q", got)
		}
	})
}
