package calibrate

import (
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func TestLittleRoomTakesMoreSweepsAndChangesNoSum(t *testing.T) {
	const count, length = 70, 64
	random, chunks := rand.New(rand.NewPCG(1, 1)), make([][]int32, count)
	for i := range count * length {
		chunks[i/length] = append(chunks[i/length], random.Int32N(testmodel.Tokens))
	}
	for _, architecture := range []string{"llama", "qwen3_moe"} {
		path := testmodel.Write(t, testmodel.Options{Architecture: architecture})
		calibrate := func(room int64) (result *imatrixfile.Matrix, together int) {
			m, err := engine.Open(t.Context(), path, job.Settings{Threads: 2})
			testenv.Must(t, err)
			defer m.Close()
			m.Within(engine.Room{Folder: t.TempDir(), Bytes: room})
			result, err = OnChunks(t.Context(), m, chunks, nil)
			testenv.Must(t, err)
			return result, m.LongSweepChunks(length)
		}
		roomy, many := calibrate(1 << 30)
		cramped, few := calibrate(1 << 18)
		if many < count || few >= count {
			t.Errorf("%s: a sweep takes %d chunks with room, and %d without", architecture, many, few)
		}
		if !reflect.DeepEqual(roomy, cramped) {
			t.Errorf("%s: the sums depend on the room", architecture)
		}
	}
}
