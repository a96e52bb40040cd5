package quantblock

import "encoding/binary"

// A plane holds some bits of each value. The values are cut into runs; a run
// takes one bit field in each of run bytes, the next run takes the next field up
// in the same bytes, and when those are full the following bytes begin.
type plane struct {
	offset, bits, run int
}

const eachByte = 0x0101010101010101

// readPlanes assembles values from their planes, lowest bits first.
func readPlanes(planes []plane, src, values []byte) {
	clear(values)
	if p := planes[0]; len(planes) == 1 && p.run == 1 { // the general loop takes several times as long
		for i := range values {
			values[i] = src[p.offset+i*p.bits>>3] >> (i * p.bits & 7) & (1<<p.bits - 1)
		}
		return
	}
	place := 0
	for _, p := range planes {
		mask := uint64(1<<p.bits-1) * eachByte
		at, shift := p.offset, 0
		for first := 0; first < len(values); first += p.run {
			run, bytes := values[first:first+p.run], src[at:at+p.run]
			for ; len(run) >= 8; run, bytes = run[8:], bytes[8:] {
				field := binary.LittleEndian.Uint64(bytes) >> (shift & 7) & mask
				binary.LittleEndian.PutUint64(run, binary.LittleEndian.Uint64(run)|field<<(place&7))
			}
			for i := range run {
				run[i] |= bytes[i] >> (shift & 7) & byte(mask) << (place & 7)
			}
			shift += p.bits
			if shift == 8 {
				at, shift = at+p.run, 0
			}
		}
		place += p.bits
	}
}

// writePlanes is the inverse of readPlanes. The planes' bytes must be zero.
func writePlanes(planes []plane, values, dst []byte) {
	place := 0
	for _, p := range planes {
		mask := uint64(1<<p.bits-1) * eachByte
		at, shift := p.offset, 0
		for first := 0; first < len(values); first += p.run {
			run, bytes := values[first:first+p.run], dst[at:at+p.run]
			for ; len(run) >= 8; run, bytes = run[8:], bytes[8:] {
				field := binary.LittleEndian.Uint64(run) >> (place & 7) & mask
				binary.LittleEndian.PutUint64(bytes, binary.LittleEndian.Uint64(bytes)|field<<(shift&7))
			}
			for i, v := range run {
				bytes[i] |= v >> (place & 7) & byte(mask) << (shift & 7)
			}
			shift += p.bits
			if shift == 8 {
				at, shift = at+p.run, 0
			}
		}
		place += p.bits
	}
}

// flipSigns converts between two's complement and an offset of 128.
func flipSigns(values []byte) {
	for ; len(values) >= 8; values = values[8:] {
		binary.LittleEndian.PutUint64(values, binary.LittleEndian.Uint64(values)^0x80*eachByte)
	}
}
