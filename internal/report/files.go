package report

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/storage/hub"
)

// Info reports a model's headers, with a row for each tensor if asked.
func Info(m inspect.Model, withTensors bool) string {
	var p page
	var rows [][]string
	for _, key := range m.Keys {
		rows = append(rows, []string{shortened(key), keyValue(m.Metadata[key])})
	}
	p.table("ll", []string{"key", "value"}, rows)
	if withTensors {
		rows = nil
		for _, t := range m.Tensors {
			rows = append(rows, []string{t.Name, shape(t.Shape), t.Type, grouped(t.Bytes)})
		}
		p.table("lllr", []string{"tensor", "shape", "type", "bytes"}, rows)
	}
	p.field("model", "%s (%s, %s)", m.Name, m.Architecture, strings.TrimSpace(m.Scheme+" "+m.Format))
	p.field("type", "%s", m.Type)
	p.field("tensors", "%s", shares(m.Types))
	p.field("parameters", "%s", grouped(m.Parameters))
	p.field("tensor data", "%s, %.3f bits per weight", size(m.TensorBytes), m.BitsPerWeight)
	if m.Chat != nil {
		p.chatFormat(*m.Chat)
	}
	return p.String()
}

func (p *page) chatFormat(c inspect.Chat) {
	if c.Problem != "" {
		p.field("chat template", "cannot be used: %s", c.Problem)
		return
	}
	oneLine := strings.NewReplacer("\n", `\n`).Replace
	origin, tools := "the template prints none, so zq spells them out", "described by zq in the system message"
	if c.Learned {
		origin = "learned from the template"
	}
	if c.ShowsTools {
		tools = "shown by the template"
	}
	p.field("tools", "%s", tools)
	p.field("tool calls", "%s (%s)", oneLine(c.Call), origin)
	p.field("reasoning", "%s", oneLine(cmp.Or(c.Reasoning, "none")))
}

func shortened(text string) string {
	if short := fmt.Sprintf("%.70s", text); len(short) < len(text) {
		return short + "..."
	}
	return text
}

func keyValue(value any) string {
	switch v := value.(type) {
	case nil:
		return "(absent)"
	case inspect.Long:
		return fmt.Sprintf("[%s items]", grouped(v.Length))
	}
	return shortened(fmt.Sprint(value))
}

// Difference reports what two models do not share.
func Difference(d inspect.Difference) string {
	var p page
	var keys, tensors [][]string
	for _, k := range d.Keys {
		keys = append(keys, []string{shortened(k.Key), keyValue(k.A), keyValue(k.B)})
	}
	side := func(t *inspect.Tensor) string {
		if t == nil {
			return keyValue(nil)
		}
		return t.Type + " " + shape(t.Shape)
	}
	for _, t := range d.Tensors {
		distance := ""
		if t.Error != nil {
			distance = fmt.Sprintf("%.3g%%", 100**t.Error)
		}
		tensors = append(tensors, []string{t.Name, side(t.A), side(t.B), distance})
	}
	if keys != nil {
		p.table("lll", []string{"key", "first", "second"}, keys)
	}
	if tensors != nil {
		p.table("lllr", []string{"tensor", "first", "second", "distance"}, tensors)
	}
	p.linef("%d keys and %d tensors differ. %d tensors have the same bytes.", len(d.Keys), len(d.Tensors), d.Equal)
	if d.Unread > 0 {
		p.linef("%d tensors are not compared, since they are not downloaded: see \"zq pull\".", d.Unread)
	}
	return p.String()
}

// Written reports a model's files.
func Written(w write.Written) string {
	var p page
	for _, path := range w.Paths {
		p.field("wrote", "%s", path)
	}
	p.field("size", "%s", size(w.Bytes))
	return p.String()
}

// Models reports those on disk.
func Models(models []hub.Stored) string {
	var p page
	var rows [][]string
	var total int64
	for _, m := range models {
		short, _, _ := strings.Cut(size(m.Bytes), " (")
		rows, total = append(rows, []string{m.Name, short, strings.Join(m.Tags, ", ")}), total+m.Bytes-m.Repeated
	}
	if rows != nil {
		p.table("lrl", []string{"model", "size", "GGUF types"}, rows)
	}
	p.linef("%d in all, %s", len(models), size(total))
	return p.String()
}

// Deleted reports a removal.
func Deleted(name string, bytes int64) string {
	var p page
	p.field("deleted", "%s", name)
	p.field("freed", "%s", size(bytes))
	return p.String()
}
