package api

import (
	"encoding/base64"
	"strings"
	"unicode/utf8"

	"github.com/zenlm/zq/internal/text/chat"
)

// content reads a string, or a list of parts that are text.
func (v field) content(separator string) string { return v.parts(separator, (*fields).part) }

// turnContent is content for a turn of a chat, which may have images.
func (v field) turnContent(separator string) string { return v.parts(separator, (*fields).partOrImage) }

func (v field) parts(separator string, read func(part *fields) string) string {
	if !v.isList() {
		return v.text()
	}
	var texts []string
	for item := range v.items() {
		if !item.isText() {
			texts = append(texts, read(item.object()))
		} else if item.enter() {
			texts = append(texts, item.text())
		}
	}
	return chat.JoinParts(texts, separator)
}

// part returns the text of a part of a message. The protocols' kinds of part do not clash, so one reader serves all.
func (f *fields) part() string {
	kind := f.get("type")
	switch kind.text() {
	case "", "text", "input_text", "output_text", "summary_text", "reasoning_text":
		return f.get("text").text()
	case "refusal":
		return f.get("refusal").text()
	case "file":
		return f.get("file").object().file()
	case "input_file":
		return f.file()
	case "document":
		return f.document()
	case "search_result":
		f.get("citations").object()
		return wrap("search_result", f.get("content").plainParts(), f.get("title").text(), f.get("source").text())
	}
	kind.fail("is %.40q, and this server reads only text, and images in the turns of a chat", kind.text())
	return ""
}

// plainParts is content within a document, where no further document may be.
func (v field) plainParts() string {
	if !v.isList() {
		return v.text()
	}
	var texts []string
	for part := range v.objects() {
		part.get("type").oneOf("text")
		texts = append(texts, part.get("text").text())
	}
	return strings.Join(texts, "\n")
}

// document reads one of Anthropic's document blocks, if it is text.
func (f *fields) document() string {
	source := f.get("source").object()
	var text string
	switch kind := source.get("type"); kind.text() {
	case "text":
		source.get("media_type").oneOf("text/plain")
		text = source.get("data").text()
	case "content":
		text = source.get("content").plainParts()
	default:
		kind.fail("is %.40q, and a document must be text: send its text, or its pages as images", kind.text())
	}
	f.get("citations").object()
	return wrap("document", text, f.get("title").text(), f.get("context").text())
}

// file reads one of OpenAI's file parts, if it is text that comes with the request.
func (f *fields) file() string {
	for _, key := range []string{"file_id", "file_url"} {
		if v := f.get(key); v.given() {
			v.refuse("this server neither stores nor fetches files: send the text in file_data")
		}
	}
	v := f.get("file_data")
	head, encoded, _ := strings.Cut(v.needed(), ";base64,")
	data, err := base64.StdEncoding.DecodeString(encoded)
	isText := strings.HasPrefix(head, "data:text/") || head == "data:application/json"
	if err != nil || !isText || !utf8.Valid(data) {
		v.fail("must be UTF-8 in a URL that begins data:text/plain;base64, since a file must be text")
	}
	return wrap("document", string(data), f.get("filename").text())
}

// wrap sets a text off from the rest of a message, under those of its headings that are not empty.
func wrap(tag, text string, headings ...string) string {
	lines := []string{"<" + tag + ">"}
	for _, heading := range headings {
		if heading != "" {
			lines = append(lines, heading)
		}
	}
	return strings.Join(append(lines, text, "</"+tag+">"), "\n")
}
