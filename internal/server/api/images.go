package api

import (
	"encoding/base64"
	"strings"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/text/chat"
)

const (
	maxImages  = 256
	noFetching = "this server fetches no URL and opens no file: send the image itself, in base64"
)

// partOrImage is part for a turn of a chat. It returns an image's mark.
func (f *fields) partOrImage() string {
	switch f.get("type").text() {
	case "image_url", "input_image":
		if id := f.get("file_id"); id.given() {
			id.refuse(noFetching)
		}
		f.imageDetail()
		address := f.get("image_url")
		if address.isObject() {
			described := address.object()
			described.imageDetail()
			address = described.get("url")
		}
		if !strings.HasPrefix(address.raw, `"data:`) && address.given() {
			address.fail("must be a data: URL, since " + noFetching)
		}
		return address.image()
	case "image":
		source := f.get("source").object()
		if kind := source.get("type"); kind.text() != "base64" {
			kind.fail("must be base64, since " + noFetching)
		}
		source.get("media_type").text() // the bytes say what they are
		return source.get("data").image()
	}
	return f.part()
}

// imageDetail passes over the wish for fewer tokens, which only the operator can grant.
func (f *fields) imageDetail() {
	if detail := f.get("detail"); detail.oneOf("auto", "high", "original", "low") == "low" {
		detail.ignore()
	}
}

// image reads base64, which may be within a data: URL, and returns the image's mark.
func (v field) image() string {
	encoded, r := v.needed(), v.owner.reading
	if head, rest, found := strings.Cut(encoded, ";base64,"); found && strings.HasPrefix(head, "data:") {
		encoded = rest
	}
	if len(r.images) == maxImages {
		v.fail("is past the limit of %d images in a request", maxImages)
	}
	if r.err != nil {
		return ""
	}
	data, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(encoded, "=\r\n"))
	if err != nil {
		v.fail("is not base64, and " + noFetching)
		return ""
	}
	file, err := picture.Open(data)
	if err != nil {
		v.fail("cannot be used: %v", err)
		return ""
	}
	r.images = append(r.images, file)
	return chat.ImageMark(len(r.images) - 1)
}

// imageList reads Ollama's, which go before their message's text.
func (v field) imageList() (marks string) {
	for item := range v.items() {
		marks += item.image()
	}
	return marks
}

// withImages gives a request those that were read with its messages.
func (x *exchange) withImages(r decode.Request) decode.Request {
	r.Images = x.images
	return r
}
