package source

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/base/parallel"
)

// Fingerprint is a SHA-256 digest of all that decides what the model computes from tokens:
// its architecture's keys, and its tensors. Files store it, so the recipe must not change.
func (m *Model) Fingerprint(ctx context.Context, threads int) (string, error) {
	pool := parallel.NewPool(threads)
	defer pool.Close()
	sums, errs := make([][]byte, len(m.Tensors)), make([]error, len(m.Tensors))
	pool.Run(len(sums), func(_, i int) {
		sums[i], errs[i] = m.Tensors[i].Digest(ctx)
		if m.Tensors[i].Bytes() > 1<<20 { // or the whole model would end up resident
			mmap.Release()
		}
	})
	digest := sha256.New()
	architecture, _ := m.Meta.String("general.architecture")
	for _, key := range m.Meta.Keys() {
		if value, _ := m.Meta.Get(key); strings.HasPrefix(key, architecture+".") {
			_, _ = fmt.Fprintf(digest, "%q %v\n", key, value) // a hash cannot fail
		}
	}
	for i, t := range m.Tensors {
		_, _ = fmt.Fprintf(digest, "%q %s %v %x\n", t.Name, t.Type, t.Shape, sums[i])
	}
	return fmt.Sprintf("sha256:%x", digest.Sum(nil)), cmp.Or(errs...)
}

// KeysDigest is a SHA-256 digest of all the model's keys, its tokenizer's among them.
func (m *Model) KeysDigest() string {
	digest := sha256.New()
	for _, key := range m.Meta.Keys() {
		value, _ := m.Meta.Get(key)
		_, _ = fmt.Fprintf(digest, "%q %#v\n", key, value) // a hash cannot fail
	}
	return fmt.Sprintf("sha256:%x", digest.Sum(nil))
}

// Digest is a SHA-256 digest of the tensor's bytes.
func (t *Tensor) Digest(ctx context.Context) ([]byte, error) {
	const rows = 256
	var scratch []byte
	digest := sha256.New()
	for first := 0; first < t.Rows(); first += rows {
		data, err := t.Read(first, min(rows, t.Rows()-first), &scratch)
		err = cmp.Or(err, ctx.Err())
		if err != nil {
			return nil, err
		}
		digest.Write(data)
	}
	return digest.Sum(nil), nil
}
