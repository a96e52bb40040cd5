package chat

import (
	"errors"
	"slices"
	"strings"
	"testing"
)

func twoImages(role, content string) Request {
	images := &Images{Placeholder: "<s>", Wrapped: "(<s>)", Token: "#", All: []Image{
		{Text: "a#b#", Runs: [][]int32{{-1, -2}, {-3}}}, {Text: "#", Runs: [][]int32{{-4}}},
	}}
	content = strings.NewReplacer("FIRST", ImageMark(0), "SECOND", ImageMark(1)).Replace(content)
	return Request{Messages: []Message{{Role: role, Content: content}}, Images: images, PlainContent: true}
}

func TestImagesTakeThePlaceOfTheirPlaceholders(t *testing.T) {
	const inParts = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}" +
		"{% for p in m.content %}{{ '[<s>]' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% endfor %}"
	for _, c := range []struct{ template, role, want string }{
		{inParts, "user", "[#] <s> </s>[a#b#]"},
		{inParts, "tool", "(#) <s> </s>(a#b#)"},
		{"{{ '' + messages[0].content }}", "user", "(#) <s> </s>(a#b#)"},
	} {
		template := load(t, metadata(c.template))
		text, ids, err := template.Prompt(twoImages(c.role, "SECOND <s> </s>FIRST"))
		if err != nil || text != c.want {
			t.Fatalf("got %q, want %q: %v", text, c.want, err)
		}
		// What the user spells stays text, so only the BOS is a control token.
		unusual := slices.DeleteFunc(ids, func(id int32) bool { return id > 2 })
		if !slices.Equal(unusual, []int32{1, -4, -1, -2, -3}) {
			t.Errorf("the soft and control tokens are %v", unusual)
		}
	}
}

func TestATemplateMayNotLoseAnImage(t *testing.T) {
	if _, err := load(t, metadata("Hello.")).Tokens(twoImages("user", "FIRST")); !errors.Is(err, errImagesLost) {
		t.Errorf("got %v", err)
	}
}
