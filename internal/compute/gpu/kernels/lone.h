// Quantized products of a single token, which also take it through its norm or activation, as `prepare` would.
// A block takes a few panels. Each warp keeps to some chunks of the columns, and has a ring of stages for their weights,
// which it fills while the kernels before it still run. The chunks are added in order, so the bits are those of product.h.
#pragma once
#include "product.h"

struct Lone {
  Job jobs[3];  // their panels are numbered one after another
  Pointer<float> x;
  Feed feed;
  int panels, stages;  // of a block, and of a warp
  Levels levels;
};

// A panel's job, and its number in that. It is past the job's end if there is no such panel.
struct Panel {
  int job, index;
};

DEVICE Panel panelOf(const Lone& a, int number) {
  const int first = unitsOf(a.jobs[0].rows), second = first + unitsOf(a.jobs[1].rows);
  return number < first ? Panel{0, number} : number < second ? Panel{1, number - first} : Panel{2, number - second};
}

// A warp's way through its chunks of each panel in turn.
struct Turn {
  int panel, chunk, stage;

  DEVICE void advance(int chunks, int stages) {
    chunk += blockDim.x / Lanes, stage = stage + 1 < stages ? stage + 1 : 0;
    if (chunk >= chunks) chunk = warp(), panel++;
  }
};

// Shared memory has room for the norm's sums, each warp's stages, [panel][chunk][row] floats, and the input.
template <class Format> DEVICE void multiplyLone(const Lone& a) {
  typedef Stage<Format> S;
  constexpr int InputBytes = inputBytesOf(Format::Columns, 1);
  startLater();
  const Feed& f = a.feed;
  const int warps = blockDim.x / Lanes, blocks = f.columns / Format::Columns, chunks = (f.columns + Chunk - 1) / Chunk;
  const int firstPanel = blockIdx.x * a.panels;
  const int panels = least(a.panels, unitsOf(a.jobs[0].rows) + unitsOf(a.jobs[1].rows) + unitsOf(a.jobs[2].rows) - firstPanel);
  Pointer<Byte> stages = as<Byte>(sharedFloats() + ReductionFloats), ring = stages + warp() * a.stages * S::PanelBytes;
  Pointer<float> parts = as<float>(stages + warps * a.stages * S::PanelBytes);
  Pointer<Byte> input = as<Byte>(parts + a.panels * chunks * PanelRows);

  Turn copied = {0, warp(), 0};
  auto copyNext = [&] {
    if (copied.panel < panels) {
      const Panel p = panelOf(a, firstPanel + copied.panel);
      const int start = copied.chunk * S::Blocks;
      Pointer<Byte> from = jobOf(a.jobs, p.job).weights + ((Offset)p.index * blocks + start) * Format::Bytes;
      S::copyPanel(ring + copied.stage * S::PanelBytes, from, S::Blocks == 1 ? 1 : least(S::Blocks, blocks - start));
    }
    endCopyGroup();
    copied.advance(chunks, a.stages);
  };
  if (threadIdx.x == 0 && f.norm.weight) prefetch(as<Byte>(f.norm.weight), 4 * f.norm.width);
#pragma unroll 1
  for (int stage = 0; stage < a.stages; stage++) copyNext();
  awaitEarlier();

  // The warp with a panel's number in the block will write its outputs.
  const Panel own = panelOf(a, firstPanel + warp());
  const Job job = jobOf(a.jobs, own.job);
  const int row = own.index * PanelRows + lane();
  const bool writes = warp() < panels && row < job.rows;
  const float bias = writes && job.bias ? job.bias[row] : 0, before = writes && job.add ? job.out.start[row] : 0;

  const Moments moments = momentsOf(f.norm, a.x, normThreadsOf(f));
#pragma unroll 1
  for (int chunk = warp(); chunk < chunks; chunk += warps) {
    const int first = chunk * Chunk + 8 * lane();
    roundInto(input, Format::Columns, 1, 0, fed(f, moments, fetch<true>(f, a.x, f.factor, first), first), first, f.columns);
  }
#pragma unroll 1
  for (Turn t = {0, warp(), 0}; t.panel < panels; t.advance(chunks, a.stages)) {
    awaitCopyGroups(a.stages - 1);
    syncWarp();
    float sums[1][8] = {};
    const int start = t.chunk * S::Blocks, count = S::Blocks == 1 ? 1 : least(S::Blocks, blocks - start);
#pragma unroll 1
    for (int block = 0; block < count; block++) {
      Format::template addBlock<StagedPitch, 1>(sums, a.levels, ring + (t.stage * S::PanelBytes + block * S::BlockBytes), input + (start + block) * InputBytes, 0);
    }
    if (lane() % 4 == 0) as<Four>(parts + (t.panel * chunks + t.chunk) * PanelRows)[lane() / 4] = slotOf(sums[0], 0);
    syncWarp();
    copyNext();
  }
  syncBlock();
  if (!writes) return;
  float total = 0;
#pragma unroll 8
  for (int chunk = 0; chunk < chunks; chunk++) total += parts[(warp() * chunks + chunk) * PanelRows + lane()];
  if (job.bias) total += bias;
  job.out.start[row] = job.add ? before + total : total;
}
