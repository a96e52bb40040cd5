package checkpoint

import (
	"archive/zip"
	"bytes"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

// stateDict is {"w": a 2 x 3 view, with strides 1 and 2, of a storage of 6 floats}, in protocol 2.
const stateDict = "\x80\x02}X\x01\x00\x00\x00wctorch._utils\n_rebuild_tensor_v2\n" +
	"((X\x07\x00\x00\x00storagectorch\nFloatStorage\nX\x01\x00\x00\x000X\x03\x00\x00\x00cpuK\x06tQ" +
	"K\x00K\x02K\x03\x86K\x01K\x02\x86\x89ccollections\nOrderedDict\n)RtRs."

func archive(t testing.TB, pickle string) []byte {
	var file bytes.Buffer
	w := zip.NewWriter(&file)
	for _, entry := range [][2]string{{"model/data.pkl", pickle}, {"model/data/0", strings.Repeat("\x00", 24)}} {
		part, err := w.CreateHeader(&zip.FileHeader{Name: entry[0]})
		testenv.Must(t, err)
		_, err = part.Write([]byte(entry[1]))
		testenv.Must(t, err)
	}
	testenv.Must(t, w.Close())
	return file.Bytes()
}

func readBytes(file []byte) (map[string]*Tensor, error) {
	return readTorch("model.bin", bytes.NewReader(file), int64(len(file)))
}

func TestAViewMustLieInItsStorage(t *testing.T) {
	tensors, err := readBytes(archive(t, stateDict))
	testenv.Must(t, err)
	if tensors["w"].Section.Size() != 24 || tensors["w"].Strides[1] != 2 {
		t.Errorf("got %+v", tensors["w"])
	}
	_, err = readBytes(archive(t, strings.Replace(stateDict, "QK\x00", "QK\x01", 1)))
	testenv.WantError(t, err, "model.bin", "outside its storage")
}

func TestOnlyTensorsAreRebuilt(t *testing.T) {
	for _, pickle := range []string{
		"\x80\x02cos\nsystem\nX\x04\x00\x00\x00true\x85R.",
		"\x80\x04\x8c\x08builtins\x8c\x04eval\x93\x8c\x011\x85R.",
		strings.Replace(stateDict, "collections\nOrderedDict", "torch\nload", 1),
	} {
		for _, file := range [][]byte{archive(t, pickle), []byte(pickle)} {
			_, err := readBytes(file)
			testenv.WantError(t, err, "model.bin is refused", "nothing in it was run")
		}
	}
}

func FuzzPickle(f *testing.F) {
	f.Add(stateDict)
	f.Add("\x80\x02\x8a\x0a" + legacyMagic + ".")
	f.Add("\x80\x02]q\x00h\x00a.")
	f.Fuzz(func(t *testing.T, pickle string) {
		for _, file := range [][]byte{archive(t, pickle), []byte(pickle)} {
			tensors, _ := readBytes(file)
			for name, tensor := range tensors {
				if _, start, size := tensor.Section.Outer(); start < 0 || size < 0 || start+size > int64(len(file)) {
					t.Errorf("%q has %d bytes from %d in a file of %d", name, size, start, len(file))
				}
			}
		}
	})
}
