// Package ollama writes a model's Modelfile. Ollama does not run Jinja, so the chat template is translated:
// it is rendered on conversations of stand-ins, and the text between them becomes a Go template.
package ollama

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
)

// Modelfile is the file's text, and what Ollama can do with it.
type Modelfile struct {
	Text          string
	Tools, Thinks bool
	// Losses are sentences on what the model's own template does, and this does not.
	Losses []string
}

// Write returns the Modelfile for a GGUF with some keys, whose name needs no quotes.
func Write(file string, meta *gguf.Metadata) Modelfile {
	m := Modelfile{Text: "FROM ./" + file + "\n"}
	lang, err := prompt.Load(meta)
	if err != nil {
		return m
	}
	if template, _ := lang.Template(); template != nil && lang.Pooling == arch.NoPooling {
		format := parse.Learn(template)
		if !m.useBuiltIn(meta, format.Summary()) {
			m.translate(format, lang, strings.Contains(template.Source(), "tool"))
		}
		for id := range int32(lang.Tokenizer.Size()) {
			if piece := string(lang.Tokenizer.Piece(id)); format.Ends(id) && strconv.Quote(piece) == `"`+piece+`"` {
				m.Text += `PARAMETER stop "` + piece + "\"\n"
			}
		}
	}
	m.Text += sampling(meta)
	return m
}

// builtIn lists the families whose calls are no JSON, and for which Ollama has code of its own.
var builtIn = []struct {
	architecture, callSign string
	reasons                bool
	name                   string
}{
	{"qwen35", "<function=", true, "qwen3.5"},
	{"qwen3", "<function=", false, "qwen3-coder"},
	{"nemotron_h", "<function=", true, "nemotron-3-nano"},
	{"gemma4", "<|tool_call>", true, "gemma4"},
	{"deepseek2", "<arg_key>", true, "glm-4.7"},
	{"lfm2", "<|tool_call_start|>", false, "lfm2"},
}

func (m *Modelfile) useBuiltIn(meta *gguf.Metadata, s parse.Summary) bool {
	architecture, _ := meta.String("general.architecture")
	for _, family := range builtIn {
		if strings.HasPrefix(architecture, family.architecture) && strings.Contains(s.Call, family.callSign) &&
			(s.Reasoning != "" || !family.reasons) {
			m.Text += "RENDERER " + family.name + "\nPARSER " + family.name + "\n"
			m.Tools, m.Thinks = true, family.reasons
			return true
		}
	}
	return false
}

// translate offers no tools to a model that was never taught to call them, so that Ollama says so.
func (m *Modelfile) translate(format *parse.Format, lang *prompt.Language, taught bool) {
	summary := format.Summary()
	callTag, _, _ := strings.Cut(summary.Call, "NAME")
	callTag, _, _ = strings.Cut(callTag, "{")
	openTag, closeTag, _ := strings.Cut(summary.Reasoning, "REASONING")
	p := &prober{format: format, now: probeDate, dates: dateBlanks()}
	p.reasons = strings.TrimSpace(openTag) != "" && spell(openTag+closeTag) == openTag+closeTag
	if bos, added := lang.Tokenizer.BOS(); added {
		p.bos = string(lang.Tokenizer.Piece(bos))
	}
	if opening, _ := p.joint(start, user, setting{}); strings.Contains(opening.String(), probeDate.Format("2006")) {
		p.now, p.dates = corpus.PromptDate, nil
		m.Losses = append(m.Losses, "the date in its prompts is fixed")
	}
	compose := func(tools bool) (code string, whole bool) {
		c := &composer{prober: p, tools: tools}
		if tools && p.reasons {
			_, c.keepsThinking = p.joint(user, thinking, setting{tools: true, recent: true})
		}
		code = c.compose(callTag, openTag, closeTag)
		return code, !c.failed
	}
	var code string
	if taught && summary.Arguments == "json" && spell(callTag) == callTag {
		code, m.Tools = compose(true)
		m.Tools = m.Tools && p.agrees(code, true)
	}
	if !m.Tools {
		var whole bool
		code, whole = compose(false)
		if !whole {
			m.Losses = append(m.Losses, "it has no template, since the model's own cannot be translated")
			return
		}
	}
	if taught && !m.Tools {
		m.Losses = append(m.Losses, "it offers no tools, since a Go template cannot write them as the model's own does")
	}
	if !p.agrees(code, false) {
		m.Losses = append(m.Losses, "some of its prompts differ from those of the model's own template")
	}
	m.Text += `TEMPLATE """` + code + `"""` + "\n"
	m.Thinks = p.reasons
}

// sampling returns the authors' settings.
func sampling(meta *gguf.Metadata) (lines string) {
	for _, names := range [][2]string{
		{"temp", "temperature"}, {"top_k", "top_k"}, {"top_p", "top_p"}, {"min_p", "min_p"},
		{"penalty_repeat", "repeat_penalty"}, {"penalty_last_n", "repeat_last_n"},
	} {
		value, _ := meta.Get("general.sampling." + names[0])
		switch value.(type) {
		case float32, float64, int32, uint32:
			lines += fmt.Sprintf("PARAMETER %s %v\n", names[1], value)
		}
	}
	if lines != "" && !strings.Contains(lines, "repeat_penalty") { // Ollama's default is one that they did not ask for
		lines += "PARAMETER repeat_penalty 1\n"
	}
	return lines
}
