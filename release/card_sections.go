package release

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/authorship"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/quantize"
)

// repositoryName matches a hub id that is safe in a link and in a command.
var repositoryName = regexp.MustCompile(`^\w[\w.-]*/\w[\w.-]*$`)

// link names a recipe, and leads to its first file. A file's name has no character that Markdown reads in a link.
func link(p *part) string { return fmt.Sprintf("[%s](%s)", htmlpage.Literal(p.Type), p.Files[0].Name) }

func (p *part) bytes() (sum int64) {
	for _, file := range p.Files {
		sum += file.Bytes
	}
	return sum
}

// table is for cells that are Markdown already.
func table(alignment string, rows ...[]string) (text string) {
	rule := strings.Split(strings.NewReplacer("l", "--- ", "r", "---: ").Replace(alignment), " ")
	for _, row := range slices.Insert(slices.Clone(rows), 1, rule[:len(alignment)]) {
		text += "| " + strings.Join(row, " | ") + " |\n"
	}
	return text
}

// fenced makes a block of code that no text within it can end.
func fenced(language, text string) string {
	fence := "```"
	for strings.Contains(text, fence) {
		fence += "`"
	}
	return fence + language + "\n" + strings.TrimSuffix(text, "\n") + "\n" + fence + "\n\n"
}

func (c *card) summary() string {
	original := htmlpage.Literal(c.manifest.Source.Name)
	if id := c.key(repositoryKey); repositoryName.MatchString(id) {
		original = fmt.Sprintf("[%s](%s%s)", htmlpage.Literal(id), authorship.HubAddress, id)
	}
	var rotated, warnings []string
	for _, p := range c.parts {
		if p.Plan.Rotation != nil {
			rotated = append(rotated, htmlpage.Literal(p.Type))
		}
		if problem := p.worstFigures().Problem(); problem != "" {
			warnings = append(warnings, fmt.Sprintf("**%s is badly damaged:** %s.", htmlpage.Literal(p.Type), problem))
		}
	}
	const older = "An older runtime, or a program that is built on one, refuses them or prints nonsense."
	text := "Quantized files of " + original + ", "
	switch len(rotated) {
	case 0:
		text += "which unmodified llama.cpp and Ollama load."
	case len(c.parts):
		text += "with rotated matrices. **They need " + quantize.RotationNeeds + ".** " + older
	default:
		text += fmt.Sprintf("for llama.cpp and Ollama. **The rotated ones (%s) need %s.** %s",
			strings.Join(rotated, ", "), quantize.RotationNeeds, older)
	}
	text += " Each was measured against the original"
	if warnings == nil {
		text += ", and passed its checks"
	}
	if c.spec.Window.IgnoredByLlamaCpp() {
		warnings = append(warnings, fmt.Sprintf("The original attends to a sliding window of %d tokens, which "+
			"llama.cpp ignores for this architecture. In a longer context its results differ from the original's.",
			c.spec.Window.Size))
	}
	if license := c.key("general.license"); license != "" {
		name := htmlpage.Literal(cmp.Or(c.key("general.license.name"), license))
		if len(c.origin.LicenseText) > 0 {
			name = fmt.Sprintf("[%s](%s)", name, licenseFileName)
		}
		warnings = append(warnings, "Their licence is "+name+".")
	}
	return strings.Join(append([]string{text + "."}, warnings...), "\n\n")
}

func (c *card) choice() string {
	var text string
	if c.part(c.advice.Model) != nil {
		text = fmt.Sprintf("If in doubt, take **%s**: %s\n\n", link(c.first), c.advice.Reason)
	}
	rows := [][]string{{"with this much memory", "take"}}
	for _, f := range c.fittings {
		if p := c.part(f.name); p != nil {
			rows = append(rows, []string{memoryLabel(f.memory), link(p)})
		}
	}
	if len(rows) > 1 {
		text += table("ll", rows...) + "\n"
	}
	return "## Which file to take\n\n" + text + fmt.Sprintf("The table of files has the memory that each needs, "+
		"on a GPU or in RAM, with a context of %d tokens. Of those that fit, take the one that loses least.",
		c.context())
}

func (c *card) files() string {
	measure := "KLD"
	if c.spec.Pooling == arch.Rank {
		measure = "score error"
	} else if c.spec.Pooling != arch.NoPooling {
		measure = "cosine"
	}
	rows := [][]string{{"file", "type", "MB", "bits a weight", "memory", measure}}
	bySize := func(a, b *part) int { return cmp.Compare(b.bytes(), a.bytes()) }
	for _, p := range slices.SortedStableFunc(slices.Values(c.parts), bySize) {
		var links []string
		for _, file := range p.Files {
			links = append(links, fmt.Sprintf("[%s](%s)", htmlpage.Literal(file.Name), file.Name))
		}
		var loss string
		if figure := cmp.Or(p.Evaluation.KLDMean, p.Evaluation.CosineMean, p.Evaluation.ScoreError); figure != nil {
			loss = fmt.Sprintf("%.5f", *figure)
		}
		rows = append(rows, []string{
			strings.Join(links, "<br>"), htmlpage.Literal(p.Type), fmt.Sprintf("%.1f", float64(p.bytes())/1e6),
			fmt.Sprintf("%.2f", p.Plan.BitsPerWeight), gigabytes(p.bytes() + c.model.Overhead(c.context())), loss,
		})
	}
	text := "## Files\n\n" + table("llrrrr", rows...)
	if tower := c.towerName(); tower != "" {
		text += fmt.Sprintf("\nFor images, each needs the vision tower [%s](%s) too, and memory for that.\n",
			htmlpage.Literal(tower), tower)
	}
	return text
}

func (c *card) commands() string {
	file := c.first.Files[0].Name
	var lines string
	if c.Repository != "" {
		lines = "hf download " + c.Repository
		for _, own := range c.first.Files {
			lines += " " + own.Name
		}
		lines += strings.TrimRight(" "+c.towerName(), " ") + " --local-dir .\n"
	}
	if c.towerName() != "" {
		file += " --mmproj " + c.towerName()
	}
	switch c.spec.Pooling {
	case arch.NoPooling:
		lines += fmt.Sprintf("llama-cli -m %[1]s -c %[2]d\nllama-server -m %[1]s -c %[2]d\nzq run %[1]s\n",
			file, c.context())
	case arch.Rank:
		lines += "llama-server -m " + file + " --reranking\nzq serve " + file + "\n"
	default:
		lines += "llama-server -m " + file + " --embeddings\nzq serve " + file + "\n"
	}
	text := "## Running it\n\n" + fenced("sh", lines)
	if c.forOllama == nil {
		return text
	}
	text += fmt.Sprintf("For Ollama, put [%s](%[1]s) beside %s.", modelfileName, link(c.forOllama))
	var gains []string
	if c.modelfile.Tools {
		gains = append(gains, "tool calls")
	}
	if c.modelfile.Thinks {
		gains = append(gains, "thinking")
	}
	if gains != nil {
		text += " It sets up " + strings.Join(gains, " and ") + "."
	}
	if c.towerName() != "" {
		text += " It leaves out the vision tower."
	}
	if c.modelfile.Losses != nil {
		text += " But " + strings.Join(c.modelfile.Losses, ", and ") + "."
	}
	name := strings.ToLower(strings.ReplaceAll(c.Name, "+", "-"))
	return text + "\n\n" + fenced("sh", fmt.Sprintf("ollama create %s -f %s\nollama run %[1]s\n", name, modelfileName))
}

func (c *card) prompt() string {
	lang, err := prompt.Load(c.meta)
	if err != nil || c.spec.Pooling != arch.NoPooling {
		return ""
	}
	template, _ := lang.Template() // a broken one fails the checks
	if template == nil {
		return "## Prompt format\n\nThe model has no chat template. It continues a text."
	}
	var settings []string
	for _, key := range c.meta.Keys() {
		if name, ok := strings.CutPrefix(key, "general.sampling."); ok {
			value, _ := c.meta.Get(key)
			settings = append(settings, htmlpage.Literal(fmt.Sprintf("%s %v", name, value)))
		}
	}
	request := chat.Request{AddGenerationPrompt: true, Now: corpus.PromptDate, Messages: []chat.Message{
		{Role: "system", Content: "{system_prompt}"}, {Role: "user", Content: "{prompt}"},
	}}
	example, err := template.Render(request)
	if err != nil { // it may take no system message
		request.Messages = request.Messages[1:]
		example, _ = template.Render(request)
	}
	text := "## Prompt format\n\nEach file has the chat template, and runtimes apply it.\n\n" + fenced("text", example)
	if settings != nil {
		text += "The files also have the sampling settings: " + strings.Join(settings, ", ") + "."
	}
	return text
}

func (c *card) measurements() string {
	text := "## Measurements\n\n"
	if c.hasPlot {
		text += "![Size against loss](" + plotName + ")\n\n"
	}
	switch c.spec.Pooling {
	case arch.NoPooling:
		text += "KLD is the mean KL divergence from the original, in nats, with its standard error. " +
			"Top-1 is how often both favour the same token. Intervals are at 95%."
	case arch.Rank:
		text += "The score error is the mean distance from the original's logit. " +
			"The rank correlation is Spearman's, between the two models' scores."
	default:
		text += "The cosine is between a text's embedding and the original's, so 1 is no loss. " +
			"The rank correlation is Spearman's, between the two models' similarities of pairs of texts."
	}
	if c.Evaluation.Text == "" && c.Evaluation.Texts == nil {
		text += " The text is zq's built-in held-out one, which is model-written and is never calibrated on."
	} else {
		text += " Each table is headed by the name of its text."
	}
	sections := htmlpage.Page{Sections: report.EvalSections(c.figures)}.Markdown()
	return text + "\n\n" + regexp.MustCompile(`(?m)^## `).ReplaceAllString(sections, "### ")
}

var layerPrefix = regexp.MustCompile(`^blk\.\d+\.`)

// types has a row for each kind of tensor that some file quantizes.
func (c *card) types() string {
	var kinds []string
	counts := make([]map[string]map[string]int, len(c.parts))
	header := []string{"tensor"}
	for i, p := range c.parts {
		counts[i], header = map[string]map[string]int{}, append(header, htmlpage.Literal(p.Type))
		for _, t := range p.Plan.Tensors {
			kind := strings.TrimSuffix(layerPrefix.ReplaceAllString(t.Name, ""), ".weight")
			if counts[i][kind] == nil {
				counts[i][kind] = map[string]int{}
			}
			counts[i][kind][t.Type]++
			if t.Type != "F32" && !slices.Contains(kinds, kind) {
				kinds = append(kinds, kind)
			}
		}
	}
	rows := [][]string{header}
	for _, kind := range kinds {
		row := []string{htmlpage.Literal(kind)}
		for _, own := range counts {
			types := slices.Sorted(maps.Keys(own[kind]))
			for i := 0; len(types) > 1 && i < len(types); i++ {
				types[i] = fmt.Sprintf("%d %s", own[kind][types[i]], types[i])
			}
			row = append(row, htmlpage.Literal(strings.Join(types, ", ")))
		}
		rows = append(rows, row)
	}
	return "## Tensor types\n\nWhere the layers differ, each type has its count. All other tensors are F32.\n\n" +
		table(strings.Repeat("l", len(header)), rows...)
}

var methods = map[string]string{
	"rtn":  "rounding to nearest",
	"gptq": "GPTQ's error feedback",
	"best": "GPTQ's error feedback, with weights from the loss's gradients",
}

func (c *card) method() string {
	var ways []string
	names := map[string][]string{}
	for _, p := range c.parts {
		way := methods[p.Plan.Method]
		if p.Plan.Importance == "" {
			way += ", without calibration"
		}
		if p.Plan.Mix == "measured" {
			way += ", and tensor types chosen by measuring each one's loss"
		}
		if p.Plan.Text != nil && p.Plan.Text.Written > 0 {
			way += ". The model wrote a part of its calibration text itself"
		}
		if p.Plan.Folded {
			way += ". Scales are folded into the weights, so the original's adapters do not fit"
		}
		if names[way] == nil {
			ways = append(ways, way)
		}
		names[way] = append(names[way], htmlpage.Literal(p.Type))
	}
	m := &c.manifest
	text := fmt.Sprintf("## How they were made\n\nzq %s made them with its %s kernels",
		htmlpage.Literal(m.ZQ), m.Kernels)
	if !c.NoCalibration {
		matrix := c.matrixName()
		text += fmt.Sprintf(", calibrating on %s. The importance matrix is [%s](%s)",
			htmlpage.Literal(m.Calibration.Name), htmlpage.Literal(matrix), matrix)
	}
	text += ".\n\n"
	for _, way := range ways {
		text += "- " + strings.Join(names[way], ", ") + ": " + way + ".\n"
	}
	return text + fmt.Sprintf("\n[%s](%[1]s) has the source's revision and each tensor's type, "+
		"and [%s](%[2]s) the checksums.", manifestName, sumsName)
}
