//go:build llama

package llamacpp

// #include "bridge.h"
import "C"

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/zenlm/zq/gguf"
)

type vocabulary struct{ rules *C.struct_llama_vocab }

// vocabularies stay for the life of the process, by a digest of their keys.
var vocabularies sync.Map

// OpenVocabulary has llama.cpp read a model's tokenizer keys.
func OpenVocabulary(meta *gguf.Metadata) (Vocabulary, error) {
	keys, digest := &gguf.Metadata{}, sha256.New()
	keys.Set("general.architecture", "llama")
	for _, key := range meta.Keys() {
		if value, _ := meta.Get(key); strings.HasPrefix(key, "tokenizer.ggml.") {
			keys.Set(key, value)
			_, _ = fmt.Fprintf(digest, "%s %#v\n", key, value) // a hash cannot fail
		}
	}
	opening, _ := vocabularies.LoadOrStore(string(digest.Sum(nil)), sync.OnceValues(func() (Vocabulary, error) {
		return throughFile(keys)
	}))
	return opening.(func() (Vocabulary, error))()
}

func throughFile(keys *gguf.Metadata) (Vocabulary, error) {
	folder, err := os.MkdirTemp("", "zq-vocabulary-")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(folder) }() // nothing in it is needed
	path := filepath.Join(folder, "vocabulary.gguf")
	file, err := gguf.Create(path, keys, nil)
	if err == nil {
		err = file.Commit()
	}
	if err == nil {
		err = Try(path, Options{Pooling: onlyVocabulary})
	}
	if err != nil {
		return nil, err
	}
	return openVocabulary(path)
}

func openVocabulary(path string) (Vocabulary, error) {
	keys, err := load(path, Options{}, func(p *C.struct_llama_model_params) { p.vocab_only, p.use_mmap = true, false })
	if err != nil {
		return nil, err
	}
	v := vocabulary{C.llama_model_get_vocab(keys)}
	_, err = v.Encode(nil, "a")
	return v, err
}

func (v vocabulary) Encode(ids []int32, text string) ([]int32, error) {
	for room := len(text) + 8; ; {
		ids = slices.Grow(ids, room)
		count := C.zq_tokenize(v.rules, (*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.int32_t(len(text)),
			(*C.llama_token)(unsafe.SliceData(ids[len(ids):])), C.int32_t(room))
		if count == C.ZQ_THROWN {
			return ids, failure("cannot tokenize the text")
		} else if count >= 0 {
			return ids[:len(ids)+int(count)], nil
		}
		room = int(-count)
	}
}

func (v vocabulary) Piece(id int32) []byte {
	for piece := make([]byte, 32); ; {
		count := C.llama_token_to_piece(v.rules, C.llama_token(id), (*C.char)(unsafe.Pointer(&piece[0])),
			C.int32_t(len(piece)), 0, true)
		if count >= 0 {
			return piece[:count]
		}
		piece = make([]byte, -count)
	}
}

func (v vocabulary) AddsBOS() bool { return bool(C.llama_vocab_get_add_bos(v.rules)) }

func (v vocabulary) AddsEOS() bool { return bool(C.llama_vocab_get_add_eos(v.rules)) }
