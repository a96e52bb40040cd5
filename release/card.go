package release

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/quantize"
)

// card returns the model card. texts has the release's other small files.
func (r *run) card(passed []*part, figures eval.Result, texts map[string]string) string {
	var card strings.Builder
	write := func(format string, args ...any) { fmt.Fprintf(&card, format, args...) }
	m := &r.manifest
	recorded, _ := r.source.Meta.String("general.license")
	write("---\n")
	if license := cmp.Or(r.License, r.origin.License, recorded); license != "" && licenseName.MatchString(license) {
		write("license: %q\n", license)
	} else {
		r.Progress.Warnf("the source names no licence, so the model card has none: give --license")
	}
	if r.origin.Repository != "" {
		write("base_model: %q\nbase_model_relation: quantized\n", r.origin.Repository)
	}
	write("tags:\n- gguf\n- imatrix\n---\n\n# %s, as GGUF\n\n", htmlpage.Literal(r.Name))
	runtimes := "which unmodified llama.cpp and Ollama load."
	if r.rotated() {
		runtimes = "with rotated matrices. **They need " + quantize.RotationNeeds + ".** " +
			"An older runtime, or a program that is built on one, refuses them or prints nonsense."
	}
	write("Quantized files of %s, %s %s\n\n", htmlpage.Literal(m.Source.Name), runtimes, verdictOf(passed))
	if spec, err := engine.Check(r.source); err == nil && spec.Window.IgnoredByLlamaCpp() {
		write("The original attends to a sliding window of %d tokens, which llama.cpp ignores for this architecture. "+
			"In a longer context its results differ from the original's.\n\n", spec.Window.Size)
	}
	if texts[plotName] != "" {
		write("![Size against loss](%s)\n\n", plotName)
	}
	files := htmlpage.Table{Alignment: "lllrr", Header: []string{"type", "file", "method", "MB", "bits a weight"}}
	for _, p := range passed {
		files.Rows = append(files.Rows, []string{
			p.Type, p.Files[0].Name, p.Plan.Method,
			fmt.Sprintf("%.1f", float64(p.Plan.MaxBytes)/1e6), fmt.Sprintf("%.2f", p.Plan.BitsPerWeight),
		})
	}
	write("## Files\n\n%s\n## Measurements\n\n", files.Markdown())
	write("KLD is the mean KL divergence from the original, in nats, with its standard error. " +
		"Top-1 is how often both favour the same token. Intervals are at 95%%.\n\n")
	write("%s", htmlpage.Page{Sections: report.EvalSections(figures)}.Markdown())
	write("## How they were made\n\nzq %s made them with its %s kernels, calibrating on %s. "+
		"`%s` has the source's revision, the plans and the checksums.\n",
		htmlpage.Literal(m.ZQ), m.Kernels, htmlpage.Literal(m.Calibration.Name), manifestName)
	if slices.ContainsFunc(passed, func(p *part) bool { return p.Plan.Text != nil && p.Plan.Text.Written > 0 }) {
		write("The model wrote a part of its calibration text itself.\n")
	}
	if texts[modelfileName] != "" {
		write("\nFor Ollama, run `ollama create NAME` in this folder.\n")
	}
	return card.String()
}

func verdictOf(passed []*part) string {
	var warnings string
	for _, p := range passed {
		if problem := p.worstFigures().Problem(); problem != "" {
			warnings += fmt.Sprintf("\n\n**%s is badly damaged:** %s.", htmlpage.Literal(p.Type), problem)
		}
	}
	if warnings != "" {
		return "Each was measured against the original." + warnings
	}
	return "Each was measured against the original, and passed its checks."
}

// texts returns the card and the other small files, by name.
func (r *run) texts(passed []*part, rivals []eval.Result) map[string]string {
	figures := joinFigures(passed, rivals)
	texts := map[string]string{licenseFileName: string(r.origin.LicenseText), modelfileName: r.modelfile(passed)}
	isRival := func(name string) (string, bool) { return strings.CutSuffix(name, rivalMark) }
	if plot := report.LossPlot(figures, isRival); plot != nil {
		texts[plotName] = plot.SVG()
	}
	texts[cardName] = r.card(passed, figures, texts)
	maps.DeleteFunc(texts, func(_, text string) bool { return text == "" })
	return texts
}

// modelfile returns Ollama's, for Q4_K_M or else the first type, or "" if all are in shards
// or rotated, which it does not read.
func (r *run) modelfile(passed []*part) string {
	passed = slices.DeleteFunc(slices.Clone(passed), func(p *part) bool { return len(p.Files) > 1 })
	if len(passed) == 0 || r.rotated() {
		return ""
	}
	index := slices.IndexFunc(passed, func(p *part) bool { return p.Type == "Q4_K_M" })
	text := "FROM ./" + passed[max(0, index)].Files[0].Name + "\n"
	lang, _ := prompt.Load(r.source.Meta) // the model has been run
	template, _ := lang.Template()
	if template == nil {
		return text
	}
	if converted := goTemplate(template, lang); converted != "" {
		text += `TEMPLATE """` + converted + `"""` + "\n"
	}
	for id := range int32(lang.Tokenizer.Size()) {
		piece := string(lang.Tokenizer.Piece(id))
		if lang.Tokenizer.IsStop(id) && strconv.Quote(piece) == `"`+piece+`"` {
			text += `PARAMETER stop "` + piece + "\"\n"
		}
	}
	return text
}

// goTemplate finds what the chat template puts between plain messages, and says that in Ollama's language.
func goTemplate(template *chat.Template, lang *prompt.Language) string {
	const mark = "\ufdd0"
	joints := func(roles ...string) []string {
		request := chat.Request{AddGenerationPrompt: true, Now: corpus.PromptDate}
		for _, role := range roles {
			request.Messages = append(request.Messages, chat.Message{Role: role, Content: mark})
		}
		text, _ := template.Render(request)            // a failure leaves too few parts
		if bos, added := lang.Tokenizer.BOS(); added { // Ollama adds it
			text = strings.TrimPrefix(text, string(lang.Tokenizer.Piece(bos)))
		}
		parts := strings.Split(text, mark)
		for i, part := range parts {
			parts[i] = "{{ " + strconv.Quote(part) + " }}"
		}
		if len(parts) != len(roles)+1 {
			return nil
		}
		return parts
	}
	plain, instructed := joints("user", "assistant", "user"), joints("system", "user")
	if plain == nil {
		return ""
	}
	start := plain[0] + `{{ if .System }}{{ .System }}{{ "\n\n" }}{{ end }}`
	if instructed != nil {
		start = "{{ if .System }}" + instructed[0] + "{{ .System }}" + instructed[1] +
			"{{ else }}" + plain[0] + "{{ end }}"
	}
	return start + `{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}` + plain[3] +
		`{{ else if eq .Role "assistant" }}{{ .Content }}` + plain[2] + "{{ end }}{{ end }}"
}
