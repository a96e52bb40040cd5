package engine

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// placement says where the blocks run: the first on the CPU, and the rest on the GPUs in
// order. The head is on the last GPU.
type placement struct {
	devices []*device
	// streamed is the first block that goes to a GPU when only one is held at a time.
	streamed int
	// wholeBlocks says that a GPU runs all of a block, and keeps its KV cache or its recurrent state.
	// Otherwise it only multiplies.
	wholeBlocks bool
	// fits says that blocks stay on the CPU where a GPU has no room for them.
	fits bool
}

// device is a GPU, which holds the blocks from first to end of a model that stays in memory.
type device struct {
	*offload.Device
	first, end int
	room       int64 // what was free when it was opened, less what a draft model takes
	// draftPageBytes is what a draft model takes there for the tokens of each page.
	draftPageBytes int
}

func openDevice(hardware *cuda.GPU) (*device, error) {
	q, err := gpu.Open(hardware)
	if err != nil {
		return nil, err
	}
	room, err := hardware.FreeBytes()
	if err != nil {
		q.Close()
		return nil, err
	}
	return &device{Device: offload.NewDevice(q), room: room}, nil
}

// GPUs returns the GPUs that the settings choose and that work. With "auto" there may be none.
func GPUs(s job.Settings) ([]gpu.Share, error) { return workingGPUs(s, nil) }

// Kernels returns the kind of device, and a name for the arithmetic of calibration under some settings.
func Kernels(s job.Settings) (device, kernels string, err error) {
	device, kernels = "cpu", simd.Arithmetic()
	r, err := RouteOf(s)
	if err != nil {
		return device, kernels, err
	}
	if r.GPUs != nil {
		device = r.GPUs[0].Kind
	}
	if r.Engine == Llama {
		return device, kernels + "+" + llamaArithmetic(r, s.SplitMode), nil
	}
	shares, err := GPUs(s)
	for _, share := range shares {
		device, kernels = "cuda", kernels+"+"+gpu.Arithmetic(share.GPU)
	}
	if shares != nil && s.GPULayers != nil {
		kernels += fmt.Sprint("/", *s.GPULayers)
	}
	return device, kernels, err
}

// workingGPUs also checks the products of some tensors' types.
func workingGPUs(s job.Settings, tensors []*source.Tensor) ([]gpu.Share, error) {
	choice, err := gpu.Parse(s)
	wantsCUDA := choice.Kind == "cuda" || choice.Kind == "auto" && cuda.Built
	if err != nil || !wantsCUDA || s.GPULayers != nil && *s.GPULayers == 0 {
		return nil, err
	}
	shares, err := choice.GPUs()
	for i := 0; err == nil && i < len(shares); i++ {
		err = selfCheck(shares[i].GPU, tensors)
	}
	switch {
	case err == nil:
		return shares, nil
	case choice.Kind == "cuda":
		return nil, fmt.Errorf("--device cuda cannot be used, which leaves --device cpu: %w", err)
	case errors.Is(err, cuda.ErrNoDriver) && s.GPULayers == nil && s.DeviceMap == nil && !s.CPUOffload:
		return nil, nil // nobody expects a GPU
	}
	s.Progress.Notef("computing on the CPU: %v", err)
	return nil, nil
}

// place opens the GPUs, and shares out the blocks.
func (n *Native) place(s job.Settings) error {
	shares, err := workingGPUs(s, n.Source.Tensors)
	if err != nil || shares == nil {
		return err
	}
	for _, share := range shares {
		d, err := openDevice(share.GPU)
		if err != nil {
			return err
		}
		n.devices = append(n.devices, d)
	}
	n.wholeBlocks = n.canOffload()
	counts, err := n.blockCounts(s, shares)
	if err != nil {
		return err
	}
	end := n.Spec.Layers
	n.fits = s.CPUOffload || strings.EqualFold(strings.TrimSpace(s.Device), "auto")
	for i, d := range slices.Backward(n.devices) {
		d.first, d.end = end-counts[i], end
		end = d.first
	}
	n.fit(s.Progress)
	return nil
}

// fit takes blocks off the GPUs until each has room, if that is allowed, and says where they run.
func (m *Model) fit(progress job.Progress) {
	end := m.Spec.Layers
	for _, d := range slices.Backward(m.devices) {
		d.first, d.end = end-(d.end-d.first), end
		for m.fits && d.first < end && m.gpuBytes(d) > d.room {
			d.first++
		}
		end = d.first
	}
	if last := m.headDevice(); m.fits && m.gpuBytes(last) > last.room {
		progress.Notef("computing on the CPU: %s has only %s free", last.GPU, gpu.Megabytes(last.room))
		m.closeGPUs()
		return
	}
	progress.Notef("computing on %s", m.describeGPUs())
}

// MakeRoomFor leaves a draft model its share of the GPUs. It comes before the first session.
func (m *Model) MakeRoomFor(draft *Model, progress job.Progress) {
	crowded := false
	for _, d := range m.devices {
		for _, other := range draft.devices {
			if other.GPU == d.GPU {
				d.room -= draft.gpuBytes(other)
				d.draftPageBytes = draft.gpuPageBytes(other)
			}
		}
		crowded = crowded || m.gpuBytes(d) > d.room
	}
	if crowded && m.fits {
		m.fit(progress)
	}
}

// canOffload reports whether a GPU can run all of each block.
func (n *Native) canOffload() bool {
	var caches gpu.Caches
	for _, b := range n.Spec.Graph.Layers {
		cache := offload.CacheOf(b, n.CacheType)
		if _, err := offload.Compile(b); err != nil || !cache.Fits() || !caches.Add(cache) {
			return false
		}
	}
	hasDeltas := slices.ContainsFunc(n.Source.Tensors, func(t *source.Tensor) bool { return t.Parts != nil })
	return !hasDeltas || !n.keepsDeltas()
}

// gpuPage returns the size of one GPU's share of a page, and where each cache begins in it, by its CacheLayer.
// Layers that share the cache of one on another device keep a copy of that, from the keys that their tokens carry.
func (m *Model) gpuPage(d *device) (bytes int, starts map[int]int) {
	starts = map[int]int{}
	for layer := d.first; layer < d.end && m.wholeBlocks; layer++ {
		owner := m.Spec.Graph.CacheLayer(layer)
		if _, placed := starts[owner]; !placed {
			starts[owner] = bytes
			bytes += offload.CacheOf(m.Spec.Graph.Layers[layer], m.CacheType).PageBytes()
		}
	}
	return bytes, starts
}

func (m *Model) gpuPageBytes(d *device) int {
	bytes, _ := m.gpuPage(d)
	return bytes
}

// blockCounts returns how many blocks each GPU gets, before any are left out for lack of room.
func (m *Model) blockCounts(s job.Settings, shares []gpu.Share) (counts []int, err error) {
	blocks, given, room := m.Spec.Layers, 0, int64(1)
	if s.GPULayers != nil {
		blocks = min(blocks, *s.GPULayers)
	}
	for i, share := range shares {
		counts = append(counts, share.Layers)
		given += share.Layers
		room += m.devices[i].room
	}
	if given > blocks {
		return nil, usageerr.Errorf("--device-map gives out %d blocks, but there are only %d for the GPUs",
			given, blocks)
	}
	m.streamed = m.Spec.Layers - cmp.Or(given, blocks)
	if given > 0 {
		return counts, nil
	}
	for i, d := range m.devices { // by their free memory
		counts[i] = int((int64(blocks)*d.room + room/2) / room)
		if i == len(counts)-1 {
			counts[i] = blocks
		}
		blocks, room = blocks-counts[i], room-d.room
	}
	return counts, nil
}

// contextPages is the short context that a GPU always keeps room for.
const contextPages = 64

// sessionStates is the most recurrent states that one session holds: two, and its snapshots.
const sessionStates = 2 + len(SnapshotPoints{}) + RecentSnapshots

// gpuBytes returns what a GPU needs for its weights, the buffers of a batch, and one session with a short context.
func (m *Model) gpuBytes(d *device) (bytes int64) {
	for _, t := range m.Source.Tensors {
		var block int
		if _, err := fmt.Sscanf(t.Name, "blk.%d.", &block); err == nil && block >= d.first && block < d.end ||
			t.Name == m.HeadName() && d == m.headDevice() {
			bytes += gpu.Bytes(t.TensorInfo)
		}
	}
	spec := m.Spec
	rowFloats := 4*spec.Width + 4*spec.Heads*spec.HeadWidth + 3*spec.FeedForward +
		3*spec.Experts.Used*(spec.Experts.FeedForward+spec.Width) + spec.Vocabulary/4
	recorded := 0
	for _, b := range spec.Graph.Layers[d.first:d.end] {
		recorded = max(recorded, offload.RecordWidth(b))
	}
	bytes += 5*batchTokens*int64(rowFloats+2*recorded+spec.Graph.Carried) + contextPages*int64(m.gpuPageBytes(d))
	bytes += int64(sessionStates * m.gpuStateBytes(d))
	return bytes + min(bytes, 4*int64(d.GPU.SlabBytes)) // the last slab of each size may be nearly empty
}

// checkRoom says what a model that is to stay in memory lacks.
func (m *Model) checkRoom() error {
	for _, d := range m.devices {
		if need := m.gpuBytes(d); need > d.room {
			return fmt.Errorf("%s is out of memory: %d blocks of %s need %s, and %s are free: "+
				"try --cpu-offload, a lower --gpu-layers, or --device-map",
				d.GPU, d.end-d.first, m.Source.Name, gpu.Megabytes(need), gpu.Megabytes(d.room))
		}
	}
	return nil
}

// GPUPages returns how many pages the GPUs have room for besides the weights and the recurrent states
// of some sequences, or MaxTokens.
func (m *Model) GPUPages(sequences int) int {
	pages := int64(MaxTokens)
	for _, d := range m.devices {
		if size := int64(m.gpuPageBytes(d) + d.draftPageBytes); size > 0 {
			left := d.room - m.gpuBytes(d) - int64(2*sequences)*int64(m.gpuStateBytes(d))
			pages = min(pages, contextPages+max(0, left)*9/10/size)
		}
	}
	return int(pages)
}

// deviceOf returns the GPU of a block, or nil for the CPU.
func (m *Model) deviceOf(block int, resident bool) *device {
	for _, d := range m.devices {
		if block >= d.first && block < d.end {
			return d
		}
	}
	if resident || m.devices == nil || block < m.streamed {
		return nil
	}
	return m.devices[0]
}

func (m *Model) headDevice() *device {
	if m.devices == nil {
		return nil
	}
	return m.devices[len(m.devices)-1]
}

// hostBlocks returns how many of a session's blocks have their keys and values on the CPU.
func (m *Model) hostBlocks() int {
	if !m.wholeBlocks {
		return m.Spec.Layers
	}
	return m.devices[0].first
}

func (m *Model) closeGPUs() {
	for _, d := range m.devices {
		d.Close()
	}
	m.placement = placement{}
}

// Queue returns the queue of the head's GPU, for work between the model's passes, or nil.
func (m *Model) Queue() *gpu.Queue {
	if d := m.headDevice(); d != nil {
		return d.Queue
	}
	return nil
}

// Err returns the first failure of a GPU, or of a mapped file, since the last call. What was computed in between is
// not to be kept.
func (m *Model) Err() (err error) {
	for _, d := range m.devices {
		err = cmp.Or(err, d.Err())
	}
	return cmp.Or(err, m.residence.Err())
}

func (m *Model) describeGPUs() string {
	var parts []string
	for _, d := range m.devices {
		parts = append(parts, fmt.Sprintf("%s, %d of %d blocks", d.GPU, d.end-d.first, m.Spec.Layers))
	}
	return strings.Join(parts, "; ")
}

// Device returns "cpu", or the names of the GPUs.
func (m *Model) Device() string {
	if l := m.llama(); l != nil {
		return cmp.Or(l.route.DeviceNames(), "cpu")
	}
	var names []string
	for _, d := range m.devices {
		names = append(names, d.GPU.String())
	}
	return cmp.Or(strings.Join(names, ", "), "cpu")
}

// Arithmetic names all that the bits of a result depend on, besides the model's fingerprint.
func (m *Model) Arithmetic() string {
	name := simd.Current().String()
	if l := m.llama(); l != nil {
		name += "+" + llamaArithmetic(l.route, l.Split)
	}
	if w := m.Spec.Window; w.IgnoredByLlamaCpp() { // such a window may be in keys that no fingerprint covers
		name += fmt.Sprint("+window ", w.Size, w.Layers)
	}
	for _, d := range m.devices {
		name += fmt.Sprint("+", gpu.Arithmetic(d.GPU), " ", gpu.PageLayout, m.wholeBlocks, m.streamed, d.first, d.end)
	}
	return name
}
