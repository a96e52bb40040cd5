package corpus

import (
	"encoding/base64"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/text/chat"
)

// See returns a row's images as a model sees them. Their soft tokens must stay valid for as long as it is held.
type See func(files []*picture.File) (*chat.Images, error)

// imageSlot is where a text shows the next of its row's images, in LLaVA's and ShareGPT's data sets.
const imageSlot = "<image>"

var imageKeys = []string{"images", "image"}

// imageTaker puts marks in place of the images of one row.
type imageTaker struct {
	folder string
	files  []*picture.File
	// listed are the row's own images that have no place yet.
	listed []any
}

// takeImages returns a row with marks for its images, and those. A relative path starts from the data file's folder.
func takeImages(value any, dataFile string) (any, []*picture.File, error) {
	t := &imageTaker{folder: filepath.Dir(dataFile)}
	if row, ok := value.(pyjson.Object); ok {
		for _, key := range imageKeys {
			if list, ok := Unquote(row.Get(key)).([]any); ok {
				t.listed = append(t.listed, list...)
			} else if single := row.Get(key); single != nil && single != "" {
				t.listed = append(t.listed, single)
			}
		}
		isRead := func(m pyjson.Member) bool { return slices.Contains(imageKeys, m.Key) }
		value = slices.DeleteFunc(slices.Clone(row), isRead)
	}
	value, err := t.mark(value)
	for err == nil && len(t.listed) > 0 {
		_, err = t.next() // parseShown finds them a place
	}
	return value, t.files, err
}

func (t *imageTaker) mark(value any) (_ any, err error) {
	switch value := value.(type) {
	case string:
		for err == nil && len(t.listed) > 0 && strings.Contains(value, imageSlot) {
			var mark string
			mark, err = t.next()
			value = strings.Replace(value, imageSlot, mark, 1)
		}
		return value, err
	case []any:
		items := slices.Clone(value)
		for i := 0; err == nil && i < len(items); i++ {
			items[i], err = t.mark(items[i])
		}
		return items, err
	case pyjson.Object:
		kind, _ := value.Get("type").(string)
		if slices.Contains([]string{"image", "imageurl", "inputimage"}, fold(kind)) {
			return t.part(value)
		}
		object := slices.Clone(value)
		for i := 0; err == nil && i < len(object); i++ {
			switch key := object[i].Key; {
			case slices.Contains(conversationKeys, key):
				object[i].Value, err = t.mark(Unquote(object[i].Value))
			case key != "tools" && key != "functions" && key != "tool_calls":
				object[i].Value, err = t.mark(object[i].Value)
			}
		}
		return object, err
	}
	return value, nil
}

func (t *imageTaker) part(part pyjson.Object) (string, error) {
	if name := imageName(part); name != "" {
		return t.open(name)
	}
	if len(t.listed) == 0 {
		return "", errors.New(`a part of the type "image" names no file, and the row's "images" has none left: ` +
			`give it a "path"`)
	}
	return t.next()
}

func (t *imageTaker) next() (string, error) {
	name := imageName(t.listed[0])
	t.listed = t.listed[1:]
	if name == "" {
		return "", errors.New(`an image must be the path of a file, or a data: URL: save the images as files`)
	}
	return t.open(name)
}

// imageName returns the path or URL that a value is or has, or "".
func imageName(value any) string {
	object, _ := value.(pyjson.Object)
	for _, key := range []string{"image", "path", "url", "image_url"} {
		if inner := object.Get(key); inner != nil {
			return imageName(inner)
		}
	}
	name, _ := value.(string)
	return name
}

func (t *imageTaker) open(name string) (mark string, err error) {
	var file *picture.File
	name = strings.TrimPrefix(name, "file://")
	switch head, encoded, _ := strings.Cut(name, ";base64,"); {
	case strings.HasPrefix(head, "data:"):
		var data []byte
		data, err = base64.StdEncoding.DecodeString(encoded)
		if err == nil {
			file, err = picture.Open(data)
		}
	case strings.Contains(name, "://"):
		err = fmt.Errorf("%.200q is a URL, and zq fetches none: download it, and give its path", name)
	case filepath.IsAbs(name):
		file, err = picture.ReadFile(name)
	default:
		file, err = picture.ReadFile(filepath.Join(t.folder, filepath.FromSlash(name)))
	}
	if err != nil {
		return "", fmt.Errorf("image %d: %w", len(t.files)+1, err)
	}
	t.files = append(t.files, file)
	return chat.ImageMark(len(t.files) - 1), nil
}

// parseShown is parseRow for a model that sees, unless see is nil. Images without a place go before the
// user's first message.
func parseShown(value any, dataFile string, see See) (piece, error) {
	if see == nil {
		return parseRow(value)
	}
	value, files, err := takeImages(value, dataFile)
	if err != nil {
		return piece{}, err
	}
	p, err := parseRow(value)
	if err != nil || files == nil {
		return p, err
	}
	if p.request == nil {
		return p, errors.New(`the row has images, and is no conversation: put its text in "messages"`)
	}
	messages, unplaced := p.request.Messages, ""
	for i := range files {
		mark := chat.ImageMark(i)
		if !slices.ContainsFunc(messages, func(m chat.Message) bool { return strings.Contains(m.Content, mark) }) {
			unplaced += mark
		}
	}
	if unplaced != "" {
		m := &messages[max(0, slices.IndexFunc(messages, func(m chat.Message) bool { return m.Role == "user" }))]
		m.Content = unplaced + m.Content
		m.Raw = append(turn(m.Role, m.Content), slices.DeleteFunc(m.Raw, func(member pyjson.Member) bool {
			return member.Key == "role" || member.Key == "content"
		})...)
	}
	p.prompt, p.text = "", ""
	p.request.Images, err = see(files)
	return p, err
}

// Images calls visit with each image that the rows at a path name.
func Images(path string, visit func(*picture.File) error) error {
	text := File(path)
	paths, err := text.paths(nil)
	for i := 0; err == nil && i < len(paths); i++ {
		err = text.imagesIn(paths[i], visit)
	}
	return err
}

func (t Text) imagesIn(path string, visit func(*picture.File) error) error {
	f, err := t.open(path)
	if err != nil {
		return err
	}
	defer f.close()
	if f.rows == nil {
		return nil
	}
	return f.visitRows(Visitor{Row: func(row any, _ string) error {
		_, files, err := takeImages(row, path)
		for i := 0; err == nil && i < len(files); i++ {
			err = visit(files[i])
		}
		return err
	}})
}
