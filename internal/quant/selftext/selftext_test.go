package selftext

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
)

func TestTheTextHasChatsAndDoesNotDependOnThreadsOrMemory(t *testing.T) {
	const length = 300
	template := "{% for m in messages %}[ask]{{ m.content }}{% endfor %}[answer]"
	src, err := source.Open(t.Context(), testmodel.Write(t, testmodel.Options{Template: template}), source.Options{})
	testenv.Must(t, err)
	defer func() { testenv.Must(t, src.Close()) }()
	lang, err := prompt.Load(src.Meta)
	testenv.Must(t, err)
	text, err := lang.Chunks(corpus.Calibration(), length, 2, nil)
	testenv.Must(t, err)
	defer func() { testenv.Must(t, text.Close()) }()
	o := Options{Chunks: 4, Memory: 1 << 30}
	o.Seeds, err = text.Next(2)
	testenv.Must(t, err)
	chunks, err := Write(t.Context(), src, o)
	testenv.Must(t, err)
	var chats int
	for i, chunk := range chunks {
		if len(chunk) != length || i > 0 && slices.Equal(chunk, chunks[i-1]) {
			t.Errorf("chunk %d has %d tokens, or repeats the last", i, len(chunk))
		}
		if strings.Contains(lang.Tokenizer.Decode(chunk), "[answer]") {
			chats++
		}
	}
	if len(chunks) != 4 || chats != 2 {
		t.Errorf("there are %d chunks, of which %d are chats", len(chunks), chats)
	}
	o.Threads, o.Memory = 3, 1
	again, err := Write(t.Context(), src, o)
	testenv.Must(t, err)
	if !reflect.DeepEqual(again, chunks) {
		t.Error("one sequence at a time gives another text")
	}
}

func TestEveryArchitectureWritesInEightBits(t *testing.T) {
	for _, model := range testmodel.EachArchitecture() {
		if model.Architecture == "bert" { // it has no logits
			continue
		}
		t.Run(model.Architecture, func(t *testing.T) {
			src, err := source.Open(t.Context(), testmodel.Write(t, model), source.Options{})
			testenv.Must(t, err)
			defer func() { testenv.Must(t, src.Close()) }()
			for _, tensor := range writer(src).Tensors {
				isRouter, isDown := strings.Contains(tensor.Name, "gate_inp"), tensor.Name == "blk.0.ffn_down.weight"
				if rounded := tensor.Type == gguf.Q8_0; isRouter && rounded || isDown && !rounded {
					t.Errorf("%s is %s", tensor.Name, tensor.Type)
				}
			}
			seed := slices.Repeat([]int32{40, 50, 60, 70}, 16)
			chunks, err := Write(t.Context(), src, Options{Chunks: 2, Seeds: [][]int32{seed}})
			if err != nil || len(chunks) != 2 {
				t.Errorf("it wrote %d chunks: %v", len(chunks), err)
			}
		})
	}
}

func TestALoopIsFoundOnItsThirdTurn(t *testing.T) {
	turn := []int32{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13}
	if loops(turn[:3]) || loops(slices.Repeat(turn, 2)) || !loops(slices.Repeat(turn, 3)) {
		t.Error("a loop is missed, or found too soon")
	}
}
