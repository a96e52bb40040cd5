package corpus

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf16"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/tokenizer"
	"github.com/zenlm/zq/job"
)

const turns = "{% for m in messages %}{{ m.role }}> {{ m.content }}</s>{% endfor %}{{ (tools or '') | length or '' }}"

// options has a vocabulary of <unk>, <s>, </s>, a few pieces and the bytes.
func options(t testing.TB, context int, addBOS bool, template string) Options {
	t.Helper()
	tokens := []string{"<unk>", "<s>", "</s>", "▁", "t", "h", "th", "▁th", "▁▁"}
	types := []int32{2, 3, 3, 1, 1, 1, 1, 1, 1}
	for b := range 256 {
		tokens, types = append(tokens, fmt.Sprintf("<0x%02X>", b)), append(types, 6)
	}
	meta := new(gguf.Metadata)
	meta.Set("tokenizer.ggml.model", "llama")
	meta.Set("tokenizer.ggml.tokens", tokens)
	meta.Set("tokenizer.ggml.token_type", types)
	meta.Set("tokenizer.ggml.scores", make([]float32, len(tokens)))
	meta.Set("tokenizer.ggml.add_space_prefix", false)
	meta.Set("tokenizer.ggml.add_bos_token", addBOS)
	meta.Set("tokenizer.chat_template", template)
	o := Options{Context: context}
	var err error
	o.Tokenizer, err = tokenizer.Load(meta)
	if err == nil && template != "" {
		o.Template, err = chat.Load(meta, o.Tokenizer)
	}
	if err != nil {
		t.Fatal(err)
	}
	return o
}

func write(t testing.TB, name, content string) Text {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return File(path)
}

// read returns the tokens of all chunks.
func read(text Text, o Options) ([]int32, error) {
	r, err := Open(text, o)
	if err != nil {
		return nil, err
	}
	var ids []int32
	for {
		chunks, err := r.Next(3)
		if err != nil {
			return nil, err
		}
		if len(chunks) == 0 {
			break
		}
		ids = append(ids, slices.Concat(chunks...)...)
	}
	if len(ids) != r.Chunks()*o.Context {
		return nil, fmt.Errorf("%d tokens in %d chunks", len(ids), r.Chunks())
	}
	return ids, r.Close()
}

// spell reads a text and writes it back, with control tokens as their ids in brackets.
func spell(t *testing.T, text Text, o Options) string {
	t.Helper()
	ids, err := read(text, o)
	if err != nil {
		t.Fatal(err)
	}
	var out []byte
	for _, id := range ids {
		if o.Tokenizer.IsControl(id) {
			out = fmt.Appendf(out, "[%d]", id)
		} else {
			out = append(out, o.Tokenizer.Piece(id)...)
		}
	}
	return string(out)
}

func wide(text string, order binary.AppendByteOrder) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		out = order.AppendUint16(out, unit)
	}
	return string(out)
}

func TestChunksFollowLlamaPerplexity(t *testing.T) {
	for _, c := range []struct {
		text, want string
		context    int
		addBOS     bool
	}{
		{"abcdefghi\n", "[1]abc[1]efg", 4, true},
		{"abcdefghi\n", "abcdefgh", 4, false},
		{"a\\n</s>\n\n", "a\\n</s>\n", 1, false},
	} {
		if got := spell(t, write(t, "a.txt", c.text).Literal(), options(t, c.context, c.addBOS, "")); got != c.want {
			t.Errorf("%q gives %q, want %q", c.text, got, c.want)
		}
	}
}

func longText() string {
	var text strings.Builder
	for i := range 9000 {
		fmt.Fprintf(&text, "%sthe 中文。%d th\n", strings.Repeat(" ", i%5), i*i)
	}
	return text.String()
}

func TestStreamingEqualsTokenizingWhole(t *testing.T) {
	o, text := options(t, 1, false, ""), longText()
	want, err := o.Tokenizer.Encode(strings.TrimSuffix(text, "\n"), false)
	if err != nil {
		t.Fatal(err)
	}
	if got, err := read(write(t, "long", text), o); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %d tokens and %v, want %d", len(got), err, len(want))
	}
}

// pipe returns a text that can be read only once.
func pipe(t *testing.T, content string) Text {
	t.Helper()
	if runtime.GOOS != "linux" && runtime.GOOS != "darwin" {
		t.Skip("this system has no /dev/fd to name a pipe by")
	}
	out, in, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = out.Close() })
	go func() {
		_, _ = io.WriteString(in, content) // fails if the reader has had enough
		_ = in.Close()
	}()
	return File(fmt.Sprintf("/dev/fd/%d", out.Fd()))
}

func TestReadsPipes(t *testing.T) {
	for _, limit := range []int{0, 200} {
		o := options(t, 512, true, "")
		o.MaxChunks = limit
		if spell(t, pipe(t, longText()), o) != spell(t, write(t, "long", longText()), o) {
			t.Errorf("with a limit of %d chunks, a pipe and a file differ", limit)
		}
	}
}

func TestMemoryDoesNotGrowWithTheText(t *testing.T) {
	live := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	text, o := write(t, "long", strings.Repeat("the text goes on\n", 120_000)), options(t, 512, true, "")
	before := live()
	r, err := Open(text, o)
	if err != nil {
		t.Fatal(err)
	}
	for range r.Chunks() - 1 {
		if _, err := r.Next(1); err != nil {
			t.Fatal(err)
		}
	}
	if grown := live() - before; grown > 1<<20 {
		t.Errorf("reading 2 MB holds %d bytes", grown)
	}
	if err := r.Close(); err != nil {
		t.Error(err)
	}
}

func TestSaysHowMuchTextThereIs(t *testing.T) {
	text, o := write(t, "short.txt", strings.Repeat("x", 40)), options(t, 512, false, "")
	if _, err := read(text, o); err == nil || !strings.Contains(err.Error(), "has 40 tokens, and one chunk needs 512") {
		t.Errorf("got %v", err)
	}
	notes := ""
	o.Context, o.Progress = 16, func(e job.Event) { notes += e.Message }
	for _, c := range []struct{ asked, given int }{{1, 1}, {2, 2}, {5, 2}} {
		o.MaxChunks = c.asked
		ids, err := read(text, o)
		if err != nil || len(ids) != c.given*16 || strings.Contains(notes, "2 of the 5 chunks") != (c.asked > c.given) {
			t.Errorf("asking for %d chunks gives %d tokens, %v and the notes %q", c.asked, len(ids), err, notes)
		}
	}
}

func TestSavedFormsGiveTheCleanText(t *testing.T) {
	const clean = "one é😀\n\ntwo\n"
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	rows := "\r\n{\"text\": \"one é😀\\r\\n\", \"score\": NaN}\r\n  \n{\"text\": \"\"}\n{\"text\": \"two\"}"
	for name, content := range map[string]string{
		"bom.txt": "\ufeff" + clean, "crlf.txt": crlf,
		"little.txt": wide("\ufeff"+crlf, binary.LittleEndian), "big.txt": wide("\ufeff"+clean, binary.BigEndian),
		"cr.txt": strings.ReplaceAll(clean, "\n", "\r"), "ROWS.JSONL": "\ufeff" + rows,
		"rows": wide("\ufeff"+rows, binary.LittleEndian),
	} {
		if got := spell(t, write(t, name, content), options(t, 1, false, "")); got != "one é😀\n\ntwo" {
			t.Errorf("%s gives %q", name, got)
		}
	}
}

func TestChatRowsGoThroughTheTemplate(t *testing.T) {
	text := write(t, "chat.jsonl", `{"messages": [{"role": "user", "content": "a"}], "tools": [{}, {}]}

{"text": "</s>"}
{"messages": [{"role": "user", "content": "b"}], "tools": null}
`).Literal()
	if got, want := spell(t, text, options(t, 1, false, turns)), "user> a[2]2</s>user> b[2]"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if got, want := spell(t, text, options(t, 16, true, turns)), "[1]user> a[2]2</s>[1]u"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestCalibrationParsesControlTokensAndEvaluationDoesNot(t *testing.T) {
	for name, content := range map[string]string{
		"a.txt":   "<s>a</s><s>b</s>\n",
		"a.jsonl": `{"text": "<s>a</s>"}` + "\n" + `{"prompt": "<s>b", "completion": "</s>"}`,
	} {
		text, o := write(t, name, content), options(t, 6, true, turns)
		if got := spell(t, text, o); got != "[1]a[2][1]b[2]" {
			t.Errorf("%s is calibrated as %q", name, got)
		}
		if got := spell(t, text.Literal(), o); !strings.HasPrefix(got, "[1]<s>a<") {
			t.Errorf("%s is evaluated as %q", name, got)
		}
	}
}

func TestControlTokensAreParsedAcrossBlocks(t *testing.T) {
	o, text := options(t, 1, false, ""), strings.Repeat("the</s> <s>th\n<unk>", 5000)
	want, err := o.Tokenizer.Encode(text, true)
	if err != nil {
		t.Fatal(err)
	}
	if got, err := read(write(t, "long", text), o); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %d tokens and %v, want %d", len(got), err, len(want))
	}
}

func TestBuiltinTextsAreMixedFromTheStart(t *testing.T) {
	for _, text := range []Text{Calibration(), HeldOut()} {
		for template, signs := range map[string][]string{
			turns:                         {"user> ", "tool> ", "[2]"},
			"":                            {"user: ", "tool: ", `tools: [{"type": "function"`, `"arguments": {`},
			"{{ raise_exception('no') }}": {"user: ", "tool: "},
		} {
			whole := spell(t, text, options(t, 512, false, template))
			if strings.Contains(whole, "\n%%\n") || len(whole) < 30_000 {
				t.Errorf("%s has %d bytes, or a separator", text.Name(), len(whole))
			}
			for _, sign := range signs {
				if !strings.Contains(whole[:20_000], sign) || !strings.Contains(whole[len(whole)-20_000:], sign) {
					t.Errorf("%s lacks %q near one end", text.Name(), sign)
				}
			}
		}
	}
}

func TestCleanUndoesAnyEncoding(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.SampledFrom([]rune("a\r\né中😀\ufffd"))).Draw(t, "text")
		marked := "\ufeff" + text
		forms := []string{text, marked, wide(marked, binary.LittleEndian), wide(marked, binary.BigEndian)}
		saved := rapid.SampledFrom(forms).Draw(t, "saved")
		got, err := io.ReadAll(iotest.OneByteReader(Clean(iotest.OneByteReader(strings.NewReader(saved)), "text")))
		if want := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text); err != nil || string(got) != want {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
	})
}

func TestCleanGivesAShortFirstLineWithoutWaiting(t *testing.T) {
	for _, line := range []string{"\n", "y\n", "yes\n"} {
		typed := io.MultiReader(strings.NewReader(line), readerFunc(func([]byte) (int, error) {
			t.Errorf("after %q it waits for more", line)
			return 0, io.EOF
		}))
		buffer := make([]byte, 100)
		if n, err := Clean(typed, "text").Read(buffer); err != nil || string(buffer[:n]) != line {
			t.Errorf("%q is read as %q, %v", line, buffer[:n], err)
		}
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }
