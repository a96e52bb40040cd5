package chat

import (
	"crypto/rand"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// A message's content has a mark where it shows an image. So the many steps that join, cut and reshape
// messages carry images along as they do words. No client knows the nonce, so no text is taken for a mark.
var (
	nonce     = rand.Text()
	imageMark = regexp.MustCompile(nonce + `_(\d{1,9})_`)
)

// ImageMark returns what stands in a message's content for one of a request's Images.
func ImageMark(index int) string { return nonce + "_" + strconv.Itoa(index) + "_" }

// JoinParts joins the parts of a content. The separator goes only between two texts.
func JoinParts(parts []string, separator string) string {
	var text strings.Builder
	for i, part := range parts {
		if i > 0 && !strings.HasPrefix(part, nonce) && !strings.HasPrefix(parts[i-1], nonce) {
			text.WriteString(separator)
		}
		text.WriteString(part)
	}
	return text.String()
}

// Images are those of a conversation, as one model sees them.
type Images struct {
	// Placeholder is what the template prints for an image, and Wrapped has it with the tokens that go around it.
	Placeholder, Wrapped string
	// Token stands for a run in an image's Text.
	Token string
	All   []Image
}

// Image is the Text that takes the place of the placeholder, and the ids of each run of soft tokens in that.
type Image struct {
	Text string
	Runs [][]int32
}

var errImagesLost = errors.New("the chat template does not print each image once: " +
	"put the images in messages of the user")

// render gives run the messages with their images, and expands those in what it returns. That has an image's
// mark for each of its runs. A template that cannot take a content in parts gets the images within its text.
func (m *Images) render(messages []any, run func(messages []any) (string, error)) (text string, err error) {
	for _, inParts := range []bool{true, false} {
		shown, order := m.show(messages, inParts)
		text, err = run(shown)
		pieces := strings.Split(text, m.Placeholder)
		switch {
		case errors.Is(err, ErrRunaway):
			return "", err
		case slices.ContainsFunc(order, func(index int) bool { return index >= len(m.All) }):
			return "", errImagesLost
		case err == nil && len(pieces) == len(order)+1:
			for i, index := range order {
				pieces[i] += strings.ReplaceAll(m.All[index].Text, m.Token, ImageMark(index))
			}
			return strings.ReplaceAll(strings.Join(pieces, ""), m.disguise(), m.Placeholder), nil
		case err == nil:
			err = errImagesLost
		}
	}
	return "", err
}

// disguise hides a placeholder that a message merely spells.
func (m *Images) disguise() string { return "SPELLED" + nonce }

// show returns the messages as a template is to see them, and the images in the order of their marks.
func (m *Images) show(messages []any, inParts bool) (shown []any, order []int) {
	for _, item := range messages {
		message := slices.Clone(item.(pyjson.Object))
		at := slices.IndexFunc(message, func(member pyjson.Member) bool { return member.Key == "content" })
		if content, ok := message.Get("content").(string); ok {
			content = strings.ReplaceAll(content, m.Placeholder, m.disguise())
			texts, indexes := splitAtImages(content)
			order = append(order, indexes...)
			message[at].Value = strings.Join(texts, m.Wrapped)
			if inParts && indexes != nil && message.Get("role") == "user" {
				message[at].Value = partsOf(texts)
			}
		}
		shown = append(shown, message)
	}
	return shown, order
}

// splitAtImages returns the texts around the marks, and the index in each mark.
func splitAtImages(text string) (texts []string, indexes []int) {
	for _, match := range imageMark.FindAllStringSubmatch(text, -1) {
		index, _ := strconv.Atoi(match[1]) // the pattern took a few digits
		indexes = append(indexes, index)
	}
	return imageMark.Split(text, -1), indexes
}

func partsOf(texts []string) (parts []any) {
	for i, text := range texts {
		if i > 0 {
			parts = append(parts, pyjson.Object{{Key: "type", Value: "image"}})
		}
		if text != "" {
			parts = append(parts, pyjson.Object{{Key: "type", Value: "text"}, {Key: "text", Value: text}})
		}
	}
	return parts
}

// encode tokenizes what render returned. Control tokens lie on both sides of a run, so the
// texts between two runs can be tokenized apart.
func (m *Images) encode(t *tokenizer.Tokenizer, text string, plain []tokenizer.Span) (ids []int32, err error) {
	texts, indexes := splitAtImages(text)
	start, runs := 0, map[int]int{}
	for i, piece := range texts {
		var own []tokenizer.Span
		for ; len(plain) > 0 && plain[0].End <= start+len(piece); plain = plain[1:] {
			own = append(own, tokenizer.Span{Start: plain[0].Start - start, End: plain[0].End - start})
		}
		tokens, err := t.EncodeExcept(piece, own)
		if err != nil {
			return nil, err
		}
		ids = append(ids, tokens...)
		if i == len(indexes) {
			break
		}
		if indexes[i] >= len(m.All) {
			return nil, errImagesLost
		}
		image := m.All[indexes[i]]
		ids = append(ids, image.Runs[runs[indexes[i]]%len(image.Runs)]...)
		runs[indexes[i]]++
		start += len(piece) + len(ImageMark(indexes[i]))
	}
	return ids, nil
}
