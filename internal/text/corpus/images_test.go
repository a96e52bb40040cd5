package corpus

import (
	"bytes"
	"encoding/base64"
	"image"
	"image/png"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/text/chat"
)

func strip(t *testing.T, width int) []byte {
	var data bytes.Buffer
	testenv.Must(t, png.Encode(&data, image.NewGray(image.Rect(0, 0, width, 1))))
	return data.Bytes()
}

// seeing returns options under which an image has a soft token for each pixel, whose id is minus their number.
func seeing(t *testing.T, context int) Options {
	o := options(t, context, false, "{% for m in messages %}{{ '' + m.content }}{% endfor %}")
	o.Longest = 20
	o.See = func(files []*picture.File) (*chat.Images, error) {
		images := &chat.Images{Placeholder: "<s>", Wrapped: "<s>", Token: "#"}
		for _, file := range files {
			run := slices.Repeat([]int32{int32(-file.Width)}, file.Width)
			images.All = append(images.All, chat.Image{Text: "#", Runs: [][]int32{run}})
		}
		return images, nil
	}
	return o
}

func besideImage(t *testing.T, rows string) Text {
	text := write(t, "rows.jsonl", rows)
	testenv.Must(t, os.WriteFile(filepath.Join(filepath.Dir(text.Name()), "a.png"), strip(t, 3), 0o600))
	return text
}

func chunksOf(t *testing.T, text Text, o Options) [][]int32 {
	t.Helper()
	r, err := Open(text, o)
	testenv.Must(t, err)
	chunks, err := r.Next(r.Chunks())
	testenv.Must(t, err)
	testenv.Must(t, r.Close())
	return chunks
}

func TestRowsNameImagesAsDataSetsDo(t *testing.T) {
	inParts := func(part string) string {
		return `"messages": [{"role": "user", "content": [` + part + `, {"type": "text", "text": "t"}]}, ` +
			`{"role": "assistant", "content": "h"}]`
	}
	url := "data:image/png;base64," + base64.StdEncoding.EncodeToString(strip(t, 3))
	for _, row := range []string{
		inParts(`{"type": "image", "path": "a.png"}`),
		inParts(`{"type": "image_url", "image_url": {"url": "` + url + `"}}`),
		inParts(`{"type": "image", "text": null}`) + `, "images": [{"bytes": null, "path": "a.png"}]`,
		`"image": "a.png", "conversations": [{"from": "human", "value": "<image>t"}, {"from": "gpt", "value": "h"}]`,
		`"image": "a.png", "question": "t", "answer": "h"`,
	} {
		got := chunksOf(t, besideImage(t, "{"+row+"}"), seeing(t, 1))
		if len(got) != 1 || !slices.Equal(got[0], []int32{-3, -3, -3, 6}) {
			t.Errorf("%s gives %v", row, got)
		}
	}
	for row, want := range map[string]string{
		inParts(`{"type": "image", "url": "https://example.com/a.png"}`):           "zq fetches none",
		inParts(`{"type": "image"}`):                                               "names no file",
		inParts(`{"type": "image", "path": "rows.jsonl"}`):                         "no PNG, JPEG or WebP",
		inParts(strings.Repeat(`{"type": "image", "path": "a.png"}, `, 7) + `"t"`): "lower --image-max-tokens",
		`"image": "a.png", "text": "t"`:                                            "is no conversation",
	} {
		_, err := Open(besideImage(t, "{"+row+"}"), seeing(t, 1))
		testenv.WantError(t, err, "rows.jsonl", want)
	}
}

func TestNoChunkBeginsWithinAConversationWithImages(t *testing.T) {
	const row = `{"image": "a.png", "question": "t", "answer": "h"}` + "\n"
	got := chunksOf(t, besideImage(t, `{"input_ids": [4, 5, 4]}`+"\n"+row+row+`{"input_ids": [5]}`), seeing(t, 5))
	want := [][]int32{{4, 5, 4, -3, -3}, {-3, -3, -3, 6, -3}, {-3, -3, -3, 6, 5}}
	if !slices.EqualFunc(got, want, slices.Equal) {
		t.Errorf("got %v", got)
	}
}

func TestRowsOfTokenIDsAreTakenAsTheyAre(t *testing.T) {
	o := options(t, 1, false, "")
	for name, content := range map[string]string{
		"a.jsonl": `{"input_ids": [1, 200], "attention_mask": [1, 1]}` + "\n" + `{"input_ids": [264]}`,
		"a.json":  "[[1, 200.0], [264]]",
		"a.csv":   "tokens\n\"[1, 200]\"\n[264]\n",
	} {
		got, err := read(write(t, name, content), o)
		if err != nil || !slices.Equal(got, []int32{1, 200, 264}) {
			t.Errorf("%s gives %v: %v", name, got, err)
		}
	}
	for ids, want := range map[string]string{
		"[265]": "outside the vocabulary of 265", "[1, -100]": "item 2",
		`["the"]`: "must be a token id", "[]": "at least",
	} {
		_, err := read(write(t, "a.jsonl", `{"input_ids": `+ids+"}"), o)
		testenv.WantError(t, err, "line 1", want)
	}
}
