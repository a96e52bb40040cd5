//go:build !llama

package llamacpp

import "github.com/zenlm/zq/gguf"

// Built says whether llama.cpp is linked.
const Built = false

// Sequence claims nothing.
type Sequence struct{}

// Metal finds none.
func Metal() (name string, bytes int64, err error) { return "", 0, ErrNotBuilt }

// Try refuses.
func Try(string, Options) error { return ErrNotBuilt }

// Open refuses.
func Open(string, Options) (Model, error) { return nil, ErrNotBuilt }

// OpenVocabulary refuses.
func OpenVocabulary(*gguf.Metadata) (Vocabulary, error) { return nil, ErrNotBuilt }

// Multiply refuses.
func Multiply(Problem) (Multiplication, error) { return nil, ErrNotBuilt }

// Features names none.
func Features() string { return "" }
