package delta

import (
	"crypto/sha256"
	"testing"

	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// FuzzOpen seals its input, so that the checksum does not hide the rest of the reader.
func FuzzOpen(f *testing.F) {
	for _, name := range []string{"1bit", "lossless"} {
		data := testenv.ReadFile(f, "testdata/version1-"+name+".delta")
		f.Add(data[:len(data)-sha256.Size])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		sum := sha256.Sum256(data)
		sealed := testenv.WriteFile(t, "delta", string(data)+string(sum[:]))
		m, err := source.Open(t.Context(), "testdata/base.gguf", source.Options{Settings: under(sealed)})
		if err != nil {
			return
		}
		for _, tensor := range m.Tensors {
			row, err := tensor.Read(tensor.Rows()-1, 1, nil)
			if err == nil && len(row) != tensor.Type.RowBytes(tensor.Columns()) {
				t.Errorf("a row of %v has %d bytes", tensor.TensorInfo, len(row))
			}
		}
		testenv.Must(t, m.Close())
	})
}
