package gpu

import (
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

// This file chooses among the kernels of a product, which all give the same bits, and sizes their launches.

// stagedPitch is how far apart a panel's vectors of codes lie in shared memory.
const stagedPitch = 160

// inputBytes returns the size of one rounded block of some slots.
func inputBytes(size, slots int) int {
	const scaleBytes, sumBytes = 4, 16
	each := size + scaleBytes
	if size == chunk {
		each += sumBytes
	}
	return ceilDivide(slots*each, 8) * 8
}

// stageBytes returns the shared memory for one chunk of some panels and slots.
func (l *layout) stageBytes(panels, slots int) int {
	return chunk / l.columns * (panels*l.stagedBytes + inputBytes(l.columns, slots))
}

// evenWarps returns at most so many warps, which take about the same number of chunks.
func evenWarps(columns, most int) int {
	chunks := ceilDivide(columns, chunk)
	return ceilDivide(chunks, ceilDivide(chunks, most))
}

// productLaunch takes the numbers of bundles, of the tallest job's panels, and of jobs.
func (q *Queue) productLaunch(l *layout, bundle, bundles, panels, jobs, columns int) (kernel, cuda.Shape) {
	// With this many panels' bundles for each processor, none has to be split among warps.
	const plenty, stagedWarps = 4, 4
	k, most, warpBytes := l.kernels["narrow"], 16, 4*bundle*panel.Rows
	if bundle == wideSlots {
		k, most = l.kernels["wide"], 8
	}
	totalBytes := warpBytes
	if l.stagedBytes > 0 {
		warpBytes = l.stageBytes(1, bundle)
		for warps := stagedWarps; bundle == wideSlots && warps > 0; warps /= 2 {
			bytes := 2 * l.stageBytes(warps, bundle)
			if (q.stagesAll || bundles*panels*jobs >= plenty*q.GPU.Processors) && bytes <= q.GPU.SharedBytes {
				return l.kernels["staged"], grid(bundles, ceilDivide(panels, warps), jobs, warps*lanes, bytes/4)
			}
		}
	}
	warps := evenWarps(columns, min(most, (q.GPU.SharedBytes-totalBytes)/warpBytes))
	return k, grid(bundles, panels, jobs, warps*lanes, (totalBytes+warps*warpBytes)/4)
}

type loneArguments struct {
	jobs           [3]jobArgument
	x              cuda.Address
	feed           feedArgument
	panels, stages int32
	levels         levels
}

// multiplyLone takes a single token through a product in one launch, and reports whether it could.
func (q *Queue) multiplyLone(in Input, l *layout, jobs [3]jobArgument, columns int) bool {
	const mostStages, mostPanels, mostWarps, normWarps = 4, 6, 16, 8
	if in.Tokens != 1 || in.Routing != nil || in.Heads > 0 || l.stagedBytes == 0 || !in.isAligned(columns) {
		return false
	}
	all := 0
	for _, job := range jobs {
		if job.out.start == in.at { // other blocks would still be reading it
			return false
		}
		all += ceilDivide(int(job.rows), panel.Rows)
	}
	chunks, stageBytes := ceilDivide(columns, chunk), l.stageBytes(1, 0)
	warps := evenWarps(columns, max(normWarps, min(mostWarps, q.GPU.SharedBytes/stageBytes-2)))
	if in.Norm.Weight.Exists() {
		warps = max(warps, min(chunks, normWarps))
	}
	panels := min(warps, mostPanels, ceilDivide(all, q.GPU.Processors))
	fixed := 4*(reductionFloats+panels*chunks*panel.Rows) + columns/l.columns*inputBytes(l.columns, 1)
	room := q.GPU.SharedBytes - fixed
	stages := max(1, min(mostStages, panels*ceilDivide(chunks, warps), room/(warps*stageBytes)))
	bytes := fixed + warps*stages*stageBytes
	if bytes > q.GPU.SharedBytes {
		return false
	}
	launch(q, l.kernels["lone"], grid(ceilDivide(all, panels), 1, 1, warps*lanes, bytes/4),
		loneArguments{jobs, in.at, in.feed(columns), int32(panels), int32(stages), l.levels})
	return true
}
