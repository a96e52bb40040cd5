package source

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/checkpoint/quantized"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

const modulesName = "modules.json"

// isSettings reports whether a file, beside config.json and the tokenizer's, may say how to read a checkpoint.
func isSettings(name string) bool {
	depth, base := strings.Count(name, "/"), path.Base(name)
	return name == modulesName || quantized.SettingsFiles[name] != "" ||
		depth == 1 && base == configName || depth <= 1 && slices.Contains(sentenceConfigNames, base)
}

// sentenceModule is a step of a sentence-transformers model.
type sentenceModule struct{ Type, Path string }

func readModules(ctx context.Context, f *folder) (modules []sentenceModule, err error) {
	if f.has(modulesName) {
		err = f.readJSON(ctx, modulesName, &modules)
	}
	return modules, err
}

// readPooling finds out whether the model embeds or ranks. Nothing in Qwen3-Reranker's
// config tells it from a chat model, so like llama.cpp's converter it goes by the name.
func readPooling(ctx context.Context, f *folder, spec *arch.Spec, trainedAs string) error {
	modules, err := readModules(ctx, f)
	if err != nil {
		return err
	}
	ranks := strings.Contains(strings.ToLower(f.modelName()+path.Base(trainedAs)), "rerank")
	var dense []arch.Dense
	normalized := false
	for _, module := range modules {
		switch kind := module.Type[strings.LastIndex(module.Type, ".")+1:]; kind {
		case "Pooling":
			// Only a name in the folder's own list is opened, so none leads outside it.
			name := path.Join(module.Path, configName)
			if !f.has(name) {
				return fmt.Errorf("%s has no %.120q, though its %s names it: download that folder too",
					f.label, name, modulesName)
			}
			if err := readPoolingMode(ctx, f, name, spec); err != nil {
				return err
			}
		case "LogitScore":
			ranks = true
		case "Dense":
			name := path.Join(module.Path, configName)
			if normalized || !f.has(name) {
				return fmt.Errorf(`%s of %s has a "Dense" step, which is %w after Normalize or without its %s`,
					modulesName, f.label, arch.ErrUnsupported, configName)
			}
			step := arch.Dense{Bias: true}
			if err := f.readJSON(ctx, name, &step); err != nil {
				return err
			}
			step.Path = module.Path
			dense = append(dense, step)
		case "Normalize":
			normalized = true
		case "Transformer":
		default:
			return fmt.Errorf("%s of %s has a %.60q step, which is %w: "+
				"leaving it out would change the results", modulesName, f.label, kind, arch.ErrUnsupported)
		}
	}
	if ranks && spec.Architecture == "qwen3" && spec.Pooling == arch.NoPooling {
		spec.Pooling, spec.Labels = arch.Rank, arch.RankingLabels
	}
	if dense == nil {
		return nil
	}
	if err := spec.SetDense(dense); err != nil {
		return fmt.Errorf("%s of %s: %w", modulesName, f.label, err)
	}
	return nil
}

// addDenseSteps adds to the stored tensors those of the "Dense" steps, each of which has a file of its own.
func (m *Model) addDenseSteps(ctx context.Context, f *folder, stored *checkpoint.Checkpoint, o Options) error {
	modules, err := readModules(ctx, f)
	if err != nil {
		return err
	}
	for _, module := range modules {
		if !strings.HasSuffix("."+module.Type, ".Dense") {
			continue
		}
		name := path.Join(module.Path, "model.safetensors")
		if !f.has(name) {
			return fmt.Errorf("%s has no %.120q, though its %s names that step: download that folder too",
				f.label, name, modulesName)
		}
		own, err := f.openWeights(ctx, checkpoint.Single(f.dir, name), o.HeadersOnly)
		if err != nil {
			return err
		}
		m.closers = append(m.closers, own.Close)
		stored.Paths = append(stored.Paths, own.Paths...)
		for name, tensor := range own.Tensors {
			stored.Tensors[module.Path+"."+name] = tensor
		}
	}
	return nil
}

func readPoolingMode(ctx context.Context, f *folder, name string, spec *arch.Spec) error {
	var settings map[string]any
	if err := f.readJSON(ctx, name, &settings); err != nil {
		return err
	}
	modes := map[string]arch.Pooling{
		"mean": arch.Mean, "mean_tokens": arch.Mean,
		"cls": arch.FirstToken, "cls_token": arch.FirstToken,
		"lasttoken": arch.LastToken,
	}
	var asked []string
	for key, value := range settings {
		if mode, ok := strings.CutPrefix(key, "pooling_mode_"); ok && value == true {
			asked = append(asked, mode)
		}
	}
	if mode, ok := settings["pooling_mode"].(string); ok {
		asked = []string{mode}
	}
	if len(asked) != 1 || modes[asked[0]] == arch.NoPooling {
		return fmt.Errorf("%s asks for a pooling that GGUF cannot express: it has mean, cls and lasttoken",
			f.path(name))
	}
	spec.Pooling = modes[asked[0]]
	return nil
}

// addAnswerRows makes a ranker of a language model: its classifier is the head's rows for the answers.
func (m *Model) addAnswerRows() error {
	head := cmp.Or(m.Tensor(arch.Output), m.Tensor(arch.Embedding))
	tokens, _ := m.Meta.Strings("tokenizer.ggml.tokens")
	var answers []lazytensor.Matrix
	for _, label := range arch.RankingLabels {
		id := slices.Index(tokens, label)
		if id < 0 {
			return fmt.Errorf("%s is named as a reranker, but has no token %q to answer with: rename it if it is none",
				m.Name, label)
		}
		answers = append(answers, head.values.Slice(id, 1))
	}
	values := lazytensor.Stack(answers).As(gguf.F32)
	classifier := newTensor(arch.Classifier, []int{head.Columns(), len(answers)}, values)
	classifier.unreadable = head.unreadable
	m.add(classifier)
	names, _ := m.Meta.Strings("tokenizer.chat_templates")
	if !slices.Contains(names, "rerank") {
		m.Meta.Set("tokenizer.chat_template.rerank", arch.RankingTemplate)
		m.Meta.Set("tokenizer.chat_templates", append(slices.Clone(names), "rerank"))
	}
	return nil
}
