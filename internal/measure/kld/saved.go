package kld

import (
	"context"
	"encoding/binary"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// A saved base is a GGUF. It has the base's head and its final states, which are far smaller
// than its logits and give those back exactly. docs/files.md lists the keys.
const (
	savedType     = "zq-base"
	savedVersion  = 2 // only a file with capKey has it, so that an older zq reads the rest
	capKey        = "zq.base.logit_cap"
	versionKey    = "zq.base.version"
	textsKey      = "zq.base.texts"
	bf16InputsKey = "zq.base.bfloat16_inputs"

	headName, checksumName = "head.weight", "checksum"
)

func textKey(text int, part string) string { return fmt.Sprintf("zq.base.%d.%s", text, part) }

func statesName(text int) string { return fmt.Sprintf("states.%d", text) }

// Saver writes a base's pass over some texts.
type Saver struct {
	file *gguf.Writer
	sum  hash.Hash32
}

// NewSaver begins the file. Keep must then see each text's samples, in order.
func NewSaver(path string, base *engine.Model, texts []*Samples) (*Saver, error) {
	if err := base.NeedsOwn("--save-base"); err != nil {
		return nil, err
	}
	head, meta := base.Source.Tensor(base.HeadName()), &gguf.Metadata{}
	if head == nil {
		return nil, fmt.Errorf("%s embeds or ranks, and its pass cannot be saved: leave out --save-base",
			base.Source.Name)
	}
	meta.Set("general.type", savedType)
	meta.Set("general.name", base.Source.Name)
	meta.Set(versionKey, uint32(1))
	if limit := base.Spec.Graph.LogitCap; limit != 0 {
		meta.Set(versionKey, uint32(savedVersion))
		meta.Set(capKey, limit)
	}
	meta.Set(bf16InputsKey, base.Precision != weights.Exact && head.Type == gguf.BF16)
	for _, key := range base.Source.Meta.Keys() {
		if value, _ := base.Source.Meta.Get(key); strings.HasPrefix(key, "tokenizer.") {
			meta.Set(key, value)
		}
	}
	var names []string
	infos := []gguf.TensorInfo{{Name: headName, Type: head.Type, Shape: head.Shape}}
	for i, text := range texts {
		all, err := text.Peek(text.Count)
		if err != nil {
			return nil, err
		}
		var tokens, scored, sizes []int32
		for _, s := range all {
			if softtoken.Among(s.Tokens) {
				return nil, fmt.Errorf("%s has images, which a saved base cannot hold: "+
					"leave out --save-base, and give the model itself as --base", text.Name)
			}
			tokens = append(tokens, s.Tokens...)
			scored = append(scored, s.Scored...)
			sizes = append(sizes, int32(len(s.Tokens)), int32(len(s.Scored)))
		}
		meta.Set(textKey(i, "tokens"), tokens)
		meta.Set(textKey(i, "scored"), scored)
		meta.Set(textKey(i, "sizes"), sizes)
		meta.Set(textKey(i, "context"), uint32(text.Context))
		meta.Set(textKey(i, "chats"), text.Chats)
		names = append(names, text.Name)
		infos = append(infos, gguf.TensorInfo{
			Name: statesName(i), Type: gguf.F32, Shape: []int{base.Spec.Width, len(scored)},
		})
	}
	meta.Set(textsKey, names)
	checksum := gguf.TensorInfo{Name: checksumName, Type: gguf.I32, Shape: []int{1}}
	file, err := gguf.Create(path, meta, append(infos, checksum))
	if err != nil {
		return nil, err
	}
	s := &Saver{file, newChecksum(meta)}
	data, err := head.Read(0, head.Rows(), nil)
	if err == nil {
		_, err = io.MultiWriter(s.file, s.sum).Write(data)
	}
	if err != nil {
		s.Abort()
	}
	return s, err
}

// newChecksum begins with the texts' keys. The tensors follow.
func newChecksum(meta *gguf.Metadata) hash.Hash32 {
	sum := crc32.NewIEEE()
	for _, key := range meta.Keys() {
		if value, _ := meta.Get(key); strings.HasPrefix(key, "zq.base.") {
			_, _ = fmt.Fprintln(sum, key, value) // a hash cannot fail
		}
	}
	return sum
}

// Keep is for Options.Keep.
func (s *Saver) Keep(states []float32) error {
	return binary.Write(io.MultiWriter(s.file, s.sum), binary.LittleEndian, states)
}

// Commit gives the file its name.
func (s *Saver) Commit() error {
	if err := binary.Write(s.file, binary.LittleEndian, s.sum.Sum32()); err != nil {
		return err
	}
	return s.file.Commit()
}

// Abort does nothing after Commit.
func (s *Saver) Abort() { s.file.Abort() }

// Saved is a base's pass over some texts, from a file.
type Saved struct {
	// Meta has the base's tokenizer, and is nil for llama-perplexity's file.
	Meta       *gguf.Metadata
	Texts      []*Samples
	References []Reference
	io.Closer
}

// OpenSaved returns nil if the path is not a saved base, of zq or of llama-perplexity.
func OpenSaved(path string, models []*engine.Model) (saved *Saved, err error) {
	saved, vocabulary, err := openLogits(path, models[0])
	if saved == nil && err == nil {
		saved, vocabulary, err = openStates(path, models[0])
	}
	for i := 0; saved != nil && err == nil && i < len(models); i++ {
		err = sameVocabulary(models[i], path, saved.Meta, vocabulary)
	}
	if err != nil && saved != nil {
		_ = saved.Close() // it was only read
	}
	return saved, err
}

func damaged(path string) error {
	return fmt.Errorf("%s is a damaged or cut saved base: save it again", path)
}

func openStates(path string, m *engine.Model) (saved *Saved, vocabulary int, err error) {
	file, err := gguf.Open(path)
	if err != nil {
		return nil, 0, nil // it is opened as a model next, which says why
	}
	meta := file.Metadata()
	if kind, _ := meta.String("general.type"); kind != savedType {
		return nil, 0, file.Close()
	}
	saved = &Saved{Meta: meta, Closer: file}
	if version, _ := meta.Int(versionKey); version > savedVersion {
		return saved, 0, fmt.Errorf("%s is a saved base of version %d, from a later zq: upgrade", path, version)
	}
	names, _ := meta.Strings(textsKey)
	infos, parts := file.Tensors(), [][]byte{}
	if len(names) == 0 || len(infos) != len(names)+2 {
		return saved, 0, damaged(path)
	}
	for _, info := range infos {
		data, _ := file.Data(info.Name) // a failure shows in the checksum
		parts = append(parts, data)
	}
	err = mmap.Holding(parts[0]).Read(func() error {
		sum, last := newChecksum(meta), len(parts)-1
		for _, data := range parts[:last] {
			sum.Write(data)
		}
		if !slices.Equal(parts[last], binary.LittleEndian.AppendUint32(nil, sum.Sum32())) {
			return damaged(path)
		}
		return nil
	})
	if err != nil {
		return saved, 0, err
	}
	pack, head := matmul.Pack, infos[0]
	if bf16Inputs, _ := meta.Bool(bf16InputsKey); bf16Inputs {
		pack = matmul.PackBF16
	}
	limit, _ := meta.Float(capKey)
	stored := lazytensor.Stored(head.Type, head.Rows(), head.Columns(), parts[0])
	packed, err := pack(m.Pool(), head.Type, head.Rows(), head.Columns(), stored.Read)
	for i := 0; err == nil && i < len(names); i++ {
		text, scored := readSamples(meta, i, names[i], head.Rows())
		if text == nil || len(parts[1+i]) != 4*scored*head.Columns() {
			return saved, 0, damaged(path)
		}
		saved.Texts = append(saved.Texts, text)
		reference := &states{head: packed, limit: float32(limit), runner: m, rest: parts[1+i]}
		saved.References = append(saved.References, reference)
	}
	return saved, head.Rows(), err
}

// readSamples returns nil if the keys do not fit together.
func readSamples(meta *gguf.Metadata, text int, name string, vocabulary int) (s *Samples, total int) {
	tokens, _ := meta.Ints(textKey(text, "tokens"))
	scored, _ := meta.Ints(textKey(text, "scored"))
	sizes, _ := meta.Ints(textKey(text, "sizes"))
	s = &Samples{Name: name, Count: len(sizes) / 2}
	s.Context, _ = meta.Int(textKey(text, "context"))
	s.Chats, _ = meta.Bool(textKey(text, "chats"))
	for ; len(sizes) >= 2; sizes = sizes[2:] {
		if min(sizes[0], sizes[1]) < 1 || int(sizes[0]) > len(tokens) || int(sizes[1]) > len(scored) {
			return nil, 0
		}
		own := Sample{Tokens: tokens[:sizes[0]], Scored: scored[:sizes[1]]}
		if !own.sound(vocabulary) {
			return nil, 0
		}
		s.held, tokens, scored, total = append(s.held, own), tokens[sizes[0]:], scored[sizes[1]:], total+len(own.Scored)
	}
	if s.Count == 0 || s.Context < 1 {
		return nil, 0
	}
	return s, total
}

func (s Sample) sound(vocabulary int) bool {
	for i, position := range s.Scored {
		if position < 0 || int(position) >= len(s.Tokens)-1 || i > 0 && position <= s.Scored[i-1] {
			return false
		}
	}
	return slices.Min(s.Tokens) >= 0 && int(slices.Max(s.Tokens)) < vocabulary
}

// Limit keeps only the first samples of a saved text. 0 keeps all.
func (s *Samples) Limit(count int) {
	if count > 0 && count < s.Count {
		s.held, s.Count = s.held[:count], count
	}
}

// states is the Reference of zq's own file.
type states struct {
	head   *matmul.Matrix
	limit  float32       // of the logits, or 0
	runner *engine.Model // lends its threads
	rest   []byte
	group  [][]byte
	values []float32
}

func (s *states) prepare(_ context.Context, group []Sample, _ func() error) error {
	s.group = s.group[:0]
	for _, sample := range group {
		size := 4 * len(sample.Scored) * s.head.Columns
		s.group, s.rest = append(s.group, s.rest[:size]), s.rest[size:]
	}
	return nil
}

func (s *states) logits(sample, first int, out []float32) error {
	s.values = matmul.Grow(s.values, len(out)/s.head.Rows*s.head.Columns)
	data := s.group[sample][4*first*s.head.Columns:][:4*len(s.values)]
	err := lazytensor.Stored(gguf.F32, 1, len(s.values), data).Floats(0, 1, s.values, nil)
	s.runner.Multiplier().Multiply(s.values, matmul.Product{Matrix: s.head, Out: out})
	s.runner.SoftCap(out, s.limit)
	return err
}
