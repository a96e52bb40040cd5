package gputest

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// A page of Qwen2.5-3B has 2.25 MiB, for which the driver would take 4.
func TestPagesTakeLittleMoreThanTheirBytes(t *testing.T) {
	needRig(t)
	withSlabs(t, 16<<20)
	const pages, pageBytes = 28, 9 << 18
	q := openQueue(t)
	before := must(q.GPU.FreeBytes())
	var held []gpu.Memory
	for range pages {
		held = append(held, q.Allocate(pageBytes))
	}
	if taken := before - must(q.GPU.FreeBytes()); taken > pages*pageBytes*103/100 {
		t.Errorf("%d bytes take %d", pages*pageBytes, taken)
	}
	runtime.KeepAlive(held)
	q.Collect()
	if after := must(q.GPU.FreeBytes()); after != before {
		t.Errorf("%d bytes are not given back", before-after)
	}
}

func TestAllocationsInASlabDoNotOverlap(t *testing.T) {
	withSlabs(t, 2<<20)
	q, random := openQueue(t), rand.New(rand.NewPCG(1, 1))
	type filled struct {
		gpu.Memory
		values []float32
	}
	var held []filled
	for round := range 8 {
		for range 20 {
			values := slices.Repeat([]float32{random.Float32()}, 1+random.IntN(1<<random.IntN(18)))
			held = append(held, filled{q.Constant(values), values})
		}
		held = slices.DeleteFunc(held, func(filled) bool { return random.IntN(2) == 0 })
		q.Collect()
		for _, f := range held {
			got := make([]float32, len(f.values))
			gpu.Download(q, got, f.Memory)
			if !slices.Equal(got, f.values) {
				t.Fatalf("round %d has written over an allocation", round)
			}
		}
	}
}

func TestADraftModelTakesItsRoomFromTheBlocks(t *testing.T) {
	needRig(t)
	path, auto := testmodel.Write(t, testmodel.Options{Layers: 4}), job.Settings{Device: "auto"}
	defer rig.setMemory(1 << 30)
	rig.setMemory(18 << 20)
	var notes []string
	m, draft := open(t, path, noting(auto, &notes)), open(t, path, auto)
	pages := m.GPUPages(1)
	m.MakeRoomFor(draft, noting(auto, &notes).Progress)
	if len(notes) != 2 || !strings.Contains(notes[0], "4 of 4") || strings.Contains(notes[1], "4 of 4") {
		t.Errorf("it says %q, and has room for %d pages and then %d", notes, pages, m.GPUPages(1))
	}
}

func TestAFactorizationMakesAsManyCopiesAtAnySize(t *testing.T) {
	needRig(t)
	q, pool := openQueue(t), parallel.NewPool(1)
	defer pool.Close()
	copies := func(size int, diagonal float32) (int, bool) {
		m, before := linalg.New(size, size), rig.count("copy")
		for i := range size {
			*m.At(i, i) = 1
		}
		*m.At(size-1, size-1) = diagonal
		_, holds := linalg.Factor(pool, q, m)
		testenv.Must(t, q.Err())
		return rig.count("copy") - before, holds
	}
	small, _ := copies(32, 1)
	if large, holds := copies(128, 1); !holds || large != small {
		t.Errorf("32 columns take %d copies, and 128 take %d", small, large)
	}
	if _, holds := copies(64, -1); holds {
		t.Error("a matrix that is not positive definite is factored")
	}
}
