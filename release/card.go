package release

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/modelfile/ollama"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
)

// card is all that the model card is written from.
type card struct {
	*run
	parts   []*part
	figures eval.Result
	advice  report.Advice
	// first is the file to take, and meta its keys, which have the user's changes.
	first *part
	meta  *gguf.Metadata
	// forOllama is the file that the Modelfile names, or nil.
	forOllama *part
	modelfile ollama.Modelfile
	hasPlot   bool
}

// texts returns the card and the other small files, by name.
func (r *run) texts(passed []*part, rivals []eval.Result) (map[string]string, error) {
	c := &card{run: r, parts: passed, figures: joinFigures(passed, rivals), first: passed[0]}
	c.advice = report.Advise(joinFigures(passed, nil), nil, false)
	if advised := c.part(c.advice.Model); advised != nil {
		c.first = advised
	}
	var err error
	c.meta, err = keysOf(c.first)
	if err == nil {
		err = c.writeModelfile()
	}
	if err != nil {
		return nil, err
	}
	texts := map[string]string{licenseFileName: string(r.origin.LicenseText), modelfileName: c.modelfile.Text}
	isRival := func(name string) (string, bool) { return strings.CutSuffix(name, rivalMark) }
	if plot := report.LossPlot(c.figures, isRival); plot != nil {
		texts[plotName], c.hasPlot = plot.SVG(), true
	}
	name := htmlpage.Literal(r.Name)
	texts[cardName] = fillTemplate(r.template, c.frontMatter(), map[string]string{
		"name": name, "title": "# " + name + ", as GGUF", "summary": c.summary(), "choice": c.choice(),
		"files": c.files(), "run": c.commands(), "prompt": c.prompt(), "measurements": c.measurements(),
		"types": c.types(), "method": c.method(),
	})
	maps.DeleteFunc(texts, func(_, text string) bool { return text == "" })
	return texts, nil
}

// part returns that of a name, or nil.
func (c *card) part(name string) *part {
	if i := slices.IndexFunc(c.parts, func(p *part) bool { return p.Type == name }); i >= 0 {
		return c.parts[i]
	}
	return nil
}

func keysOf(p *part) (*gguf.Metadata, error) {
	file, err := gguf.Open(p.paths()[0])
	if err != nil {
		return nil, err
	}
	return file.Metadata().Clone(), file.Close()
}

func (c *card) key(name string) string {
	value, _ := c.meta.String(name)
	return value
}

// writeModelfile names the file to take, or else another that Ollama reads. It reads no shards and no rotated file.
func (c *card) writeModelfile() error {
	order := append([]*part{c.first}, c.parts...)
	i := slices.IndexFunc(order, func(p *part) bool { return len(p.Files) == 1 && p.Plan.Rotation == nil })
	if i < 0 {
		return nil
	}
	meta, err := keysOf(order[i])
	if err != nil {
		return err
	}
	c.forOllama, c.modelfile = order[i], ollama.Write(order[i].Files[0].Name, meta)
	for _, loss := range c.modelfile.Losses {
		c.Progress.Warnf("the Modelfile falls short: %s", loss)
	}
	return nil
}

// otherFormats are the tags of the source that say how it is stored, or its task.
var otherFormats = []string{
	"safetensors", "pytorch", "tf", "jax", "onnx", "openvino", "coreml", "mlx", "transformers", "transformers.js",
	"sentence-transformers", "text-generation", "image-text-to-text", "any-to-any",
}

func (c *card) frontMatter() []field {
	license := c.key("general.license")
	if license == "" && !c.template.Has("license") {
		c.Progress.Warnf("the source names no licence, so the files and the model card have none: give --license")
	}
	own, _ := c.meta.Strings("general.tags")
	task := "text-generation"
	switch {
	case c.towerName() != "":
		task = "image-text-to-text"
	case c.spec.Pooling == arch.Rank:
		task = "text-ranking"
	case c.spec.Pooling != arch.NoPooling && slices.Contains(own, "sentence-similarity"):
		task = "sentence-similarity"
	case c.spec.Pooling != arch.NoPooling:
		task = "feature-extraction"
	}
	tags := []string{"gguf"}
	if slices.ContainsFunc(c.parts, func(p *part) bool { return p.Plan.Importance != "" }) {
		tags = append(tags, "imatrix")
	}
	if c.key("tokenizer.chat_template") != "" && c.spec.Pooling == arch.NoPooling {
		tags = append(tags, "conversational")
	}
	for _, tag := range own {
		if tag != task && !slices.Contains(otherFormats, tag) && !slices.Contains(tags, tag) {
			tags = append(tags, tag)
		}
	}
	var relation string
	if cmp.Or(c.key(repositoryKey), c.template.Text("base_model")) != "" {
		relation = "quantized"
	}
	languages, _ := c.meta.Strings("general.languages")
	text := func(key, value string) field { return field{key: key, values: []string{value}} }
	return []field{
		{key: "license", values: strings.Split(license, ",")},
		text("license_name", c.key("general.license.name")),
		text("license_link", c.key("general.license.link")),
		text("base_model", c.key(repositoryKey)),
		text("base_model_relation", relation),
		text("pipeline_tag", task),
		text("quantized_by", c.key("general.quantized_by")),
		{"language", languages, true},
		{"tags", tags, true},
	}
}
