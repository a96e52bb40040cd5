package engine

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/cuda"
	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/simd"
	"github.com/zenlm/zq/internal/source"
	"github.com/zenlm/zq/internal/usage"
	"github.com/zenlm/zq/job"
)

// placement says where the blocks run: the first on the CPU, and the rest on the cards in
// order. The head is on the last card.
type placement struct {
	cards []*card
	// streamed is the first block that goes to a card when only one is held at a time.
	streamed int
	// whole says that a card runs all of a block, and keeps its keys and values. Otherwise it
	// only multiplies.
	whole bool
}

// Cards returns those that the settings choose and that work. With "auto" there may be none.
func Cards(s job.Settings) ([]gpu.Share, error) { return workingCards(s, nil) }

// Kernels returns "cpu", "cuda" or "metal", and a name for the arithmetic of calibration under some settings.
func Kernels(s job.Settings) (device, kernels string, err error) {
	if r, err := RouteOf(s); err != nil || r.Engine == Llama {
		return map[bool]string{true: "cpu", false: "metal"}[r.Metal == ""], simd.Arithmetic() + "+" + guestArithmetic(r.Metal), err
	}
	shares, err := Cards(s)
	device, kernels = "cpu", simd.Arithmetic()
	for _, share := range shares {
		device, kernels = "cuda", kernels+"+"+gpu.Arithmetic(share.Card)
	}
	if shares != nil && s.GPULayers != nil {
		kernels += fmt.Sprint("/", *s.GPULayers)
	}
	return device, kernels, err
}

// workingCards also checks the products of some tensors' types.
func workingCards(s job.Settings, tensors []*source.Tensor) ([]gpu.Share, error) {
	choice, err := gpu.Parse(s)
	if err != nil || choice.Kind != "cuda" && (choice.Kind != "auto" || !cuda.Built) || s.GPULayers != nil && *s.GPULayers == 0 {
		return nil, err
	}
	shares, err := choice.Cards()
	for i := 0; err == nil && i < len(shares); i++ {
		err = selfCheck(shares[i].Card, tensors)
	}
	switch {
	case err == nil:
		return shares, nil
	case choice.Kind == "cuda":
		return nil, fmt.Errorf("--device cuda cannot be used, which leaves --device cpu: %w", err)
	}
	s.Progress.Notef("computing on the CPU: %v", err)
	return nil, nil
}

// place opens the cards, and shares out the blocks.
func (m *Model) place(s job.Settings) error {
	shares, err := workingCards(s, m.Source.Tensors)
	if err != nil || shares == nil {
		return err
	}
	for _, share := range shares {
		c, err := m.openCard(share.Card)
		if err != nil {
			return err
		}
		m.cards = append(m.cards, c)
	}
	m.whole = m.cardCache().Fits() && !(m.splits() && slices.ContainsFunc(m.Source.Tensors, func(t *source.Tensor) bool { return t.Parts != nil }))
	counts, err := m.blockCounts(s, shares)
	if err != nil {
		return err
	}
	end, fit := m.Spec.Layers, s.CPUOffload || strings.EqualFold(strings.TrimSpace(s.Device), "auto")
	for i, c := range slices.Backward(m.cards) {
		c.first, c.end = end-counts[i], end
		for fit && c.first < end && m.cardBytes(c) > c.room {
			c.first++
		}
		end = c.first
	}
	if last := m.cards[len(m.cards)-1]; fit && m.cardBytes(last) > last.room {
		s.Progress.Notef("computing on the CPU: %s has only %s free", last.Card, gpu.Megabytes(last.room))
		m.closeCards()
		return nil
	}
	s.Progress.Notef("computing on %s", m.describeCards())
	return nil
}

// blockCounts returns each card's, before any are left out for lack of room.
func (m *Model) blockCounts(s job.Settings, shares []gpu.Share) (counts []int, err error) {
	blocks, given, room := m.Spec.Layers, 0, int64(1)
	if s.GPULayers != nil {
		blocks = min(blocks, *s.GPULayers)
	}
	for i, share := range shares {
		counts, given, room = append(counts, share.Layers), given+share.Layers, room+m.cards[i].room
	}
	if given > blocks {
		return nil, usage.Errorf("--device-map gives out %d blocks, but there are only %d for the cards", given, blocks)
	}
	if m.streamed = m.Spec.Layers - cmp.Or(given, blocks); given > 0 {
		return counts, nil
	}
	for i, c := range m.cards { // by their free memory
		counts[i] = int((int64(blocks)*c.room + room/2) / room)
		if i == len(counts)-1 {
			counts[i] = blocks
		}
		blocks, room = blocks-counts[i], room-c.room
	}
	return counts, nil
}

// contextPages is the short context that a card always keeps room for.
const contextPages = 64

// cardBytes returns what a card needs for its weights, the buffers of a batch, and a short context.
func (m *Model) cardBytes(c *card) (bytes int64) {
	for _, t := range m.Source.Tensors {
		var block int
		if _, err := fmt.Sscanf(t.Name, "blk.%d.", &block); err == nil && block >= c.first && block < c.end ||
			t.Name == m.HeadName() && c == m.headCard() {
			bytes += gpu.Bytes(t.TensorInfo)
		}
	}
	spec := m.Spec
	rowFloats := 4*spec.Width + 4*spec.Heads*spec.HeadWidth + 3*spec.FeedForward + 3*spec.Experts.Used*(spec.Experts.FeedForward+spec.Width) + spec.Vocabulary/4
	return bytes + 5*batchTokens*int64(rowFloats) + contextPages*int64(c.pageBytes(m))
}

// checkRoom says what a model that is to stay in memory lacks.
func (m *Model) checkRoom() error {
	for _, c := range m.cards {
		if need := m.cardBytes(c); need > c.room {
			return fmt.Errorf("%s is out of memory: %d blocks of %s need %s, and %s are free: try --cpu-offload, a lower --gpu-layers, or --device-map",
				c.Card, c.end-c.first, m.Source.Name, gpu.Megabytes(need), gpu.Megabytes(c.room))
		}
	}
	return nil
}

// CardPages returns how many pages the cards have room for besides the weights, or MaxTokens.
func (m *Model) CardPages() int {
	pages := int64(MaxTokens)
	for _, c := range m.cards {
		if size := int64(c.pageBytes(m)); size > 0 {
			pages = min(pages, contextPages+max(0, c.room-m.cardBytes(c))*9/10/size)
		}
	}
	return int(pages)
}

// cardOf returns that of a block, or nil for the CPU.
func (m *Model) cardOf(block int, resident bool) *card {
	for _, c := range m.cards {
		if block >= c.first && block < c.end {
			return c
		}
	}
	if resident || m.cards == nil || block < m.streamed {
		return nil
	}
	return m.cards[0]
}

func (m *Model) headCard() *card {
	if m.cards == nil {
		return nil
	}
	return m.cards[len(m.cards)-1]
}

// hostBlocks returns how many of a session's blocks have their keys and values on the CPU.
func (m *Model) hostBlocks() int {
	if !m.whole {
		return m.Spec.Layers
	}
	return m.cards[0].first
}

func (m *Model) closeCards() {
	for _, c := range m.cards {
		c.Close()
	}
	m.placement = placement{}
}

// Queue returns that of the head's card, for work between the model's passes, or nil.
func (m *Model) Queue() *gpu.Queue {
	if c := m.headCard(); c != nil {
		return c.Queue
	}
	return nil
}

// Err returns the first failure of a card since the last call. What was computed in between is not to be kept.
func (m *Model) Err() (err error) {
	for _, c := range m.cards {
		err = cmp.Or(err, c.Err())
	}
	return err
}

func (m *Model) describeCards() string {
	var parts []string
	for _, c := range m.cards {
		parts = append(parts, fmt.Sprintf("%s, %d of %d blocks", c.Card, c.end-c.first, m.Spec.Layers))
	}
	return strings.Join(parts, "; ")
}

// Device returns "cpu", or the names of the GPUs.
func (m *Model) Device() string {
	if m.guest != nil {
		return cmp.Or(m.guest.metal, "cpu")
	}
	var names []string
	for _, c := range m.cards {
		names = append(names, c.Card.String())
	}
	return cmp.Or(strings.Join(names, ", "), "cpu")
}

// Arithmetic names all that the bits of a result depend on, besides the model's fingerprint.
func (m *Model) Arithmetic() string {
	name := simd.Current().String()
	if m.guest != nil {
		name += "+" + guestArithmetic(m.guest.metal)
	}
	if w := m.Spec.Window; w.IgnoredByLlamaCpp() { // such a window may be in keys that no fingerprint covers
		name += fmt.Sprint("+window ", w.Size, w.Layers)
	}
	for _, c := range m.cards {
		name += fmt.Sprint("+", gpu.Arithmetic(c.Card), " ", gpu.PageLayout, m.whole, m.streamed, c.first, c.end)
	}
	return name
}
