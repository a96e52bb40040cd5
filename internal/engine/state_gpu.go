package engine

import (
	"errors"
	"slices"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/offload"
)

// stateBuffer holds one recurrent state. The host's floats have room for all of it, but those of blocks that
// a GPU runs are filled only for Session.State.
type stateBuffer struct {
	host   []float32
	shares []gpu.Memory // by device
}

var errStateLost = errors.New("a failure of the GPU has lost this sequence's recurrent state: start it again")

// stateSizeOf returns the floats of some layers' states.
func (m *Model) stateSizeOf(first, end int) (size int) {
	for _, b := range m.Spec.Graph.Layers[first:end] {
		size += b.StateSize()
	}
	return size
}

// gpuStateBytes returns one GPU's share of a state.
func (m *Model) gpuStateBytes(d *device) int {
	if !m.wholeBlocks {
		return 0
	}
	return 4 * m.stateSizeOf(d.first, d.end)
}

// mirror returns where a buffer's host has room for a GPU's share.
func (m *Model) mirror(b stateBuffer, d *device) []byte {
	return simd.AsBytes(b.host[m.stateSizeOf(0, d.first):])[:m.gpuStateBytes(d)]
}

// gpuFailed reports whether work for the GPUs is being passed over, until the next call of Err.
func (m *Model) gpuFailed() bool { return slices.ContainsFunc(m.devices, (*device).Failed) }

// equip gives a buffer the shares that it lacks. It lacks one afterwards only if gpuFailed.
func (m *Model) equip(b *stateBuffer) {
	if m.wholeBlocks && b.shares == nil {
		b.shares = make([]gpu.Memory, len(m.devices))
	}
	for i, share := range b.shares {
		if bytes := m.gpuStateBytes(m.devices[i]); bytes > 0 && !share.Exists() {
			b.shares[i] = m.devices[i].Allocate(bytes)
		}
	}
}

// copyState reports whether it could.
func (m *Model) copyState(to, from stateBuffer) bool {
	onHost := len(to.host)
	for i, share := range to.shares {
		bytes := m.gpuStateBytes(m.devices[i])
		m.devices[i].CopyBytes(share, from.shares[i], bytes)
		onHost -= bytes / 4
	}
	copy(to.host[:onHost], from.host)
	return !m.gpuFailed()
}

// eachShare waits for the GPUs, and gives move each share with its place on the host. It reports whether all went well.
func (m *Model) eachShare(b stateBuffer, move func(d *device, share gpu.Memory, mirror []byte) error) bool {
	for i, share := range b.shares {
		d := m.devices[i]
		if m.gpuStateBytes(d) == 0 {
			continue
		}
		d.Wait()
		if !share.Exists() || move(d, share, m.mirror(b, d)) != nil {
			return false
		}
	}
	return true
}

func (m *Model) downloadState(b stateBuffer) bool {
	return m.eachShare(b, func(d *device, share gpu.Memory, mirror []byte) error { return d.Read(mirror, share) })
}

func (m *Model) uploadState(b stateBuffer) bool {
	return m.eachShare(b, func(d *device, share gpu.Memory, mirror []byte) error { return d.Write(share, mirror) })
}

// makeRecords gives each GPU room to record a step of some tokens.
func (m *Model) makeRecords(r *recurrence, tokens int) {
	r.recordLength = tokens
	if !m.wholeBlocks || tokens <= r.recordRoom {
		return
	}
	r.records, r.recordRoom = r.records[:0], 0
	for _, d := range m.devices {
		width := 0
		for _, b := range m.Spec.Graph.Layers[d.first:d.end] {
			width += offload.RecordWidth(b)
		}
		r.records = append(r.records, d.Allocate(4*tokens*width))
	}
	if !m.gpuFailed() {
		r.recordRoom = tokens
	}
}

// onGPU returns what the step under way reads and writes on one device. A nil recurrence has nothing there.
func (r *recurrence) onGPU(device int) (s gpu.State) {
	if r == nil {
		return s
	}
	s.Before, s.After = r.state.shares[device], r.spare.shares[device]
	if r.recorded {
		s.Record = r.records[device]
	}
	return s
}

// replayOnGPUs is their part of replay.
func (n *Native) replayOnGPUs(r *recurrence, tokens int) {
	for i, d := range n.devices {
		if n.gpuStateBytes(d) > 0 {
			state := gpu.State{Before: r.spare.shares[i], After: r.state.shares[i], Record: r.records[i]}
			d.Replay(n.blocksOn(d, nil), gpu.Span{State: state, Position: r.before, Tokens: tokens}, r.recordLength)
			r.lost = r.lost || d.Failed()
		}
	}
}
