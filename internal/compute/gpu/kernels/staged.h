// Quantized products for many slots. A warp takes one panel and four tiles of slots through all the chunks, in order,
// so its bits are those of product.h. While it multiplies a chunk, the next is on its way to shared memory.
#pragma once
#include "product.h"

constexpr int StagedTiles = 4;

// A block has a panel for each of its warps. Its shared memory has two stages, each of the tiles and then the panels.
template <class Format> DEVICE void multiplyStaged(const Product& a) {
  typedef Stage<Format> S;
  startLater();
  const Job job = jobOf(a.jobs, blockIdx.z);
  const int warps = blockDim.x / Lanes, panels = unitsOf(job.rows), firstSlot = blockIdx.x * StagedTiles * TileSlots;
  if ((int)blockIdx.y * warps >= panels) return;
  // A warp past the end repeats the last panel, and writes nothing.
  const int own = blockIdx.y * warps + warp(), panel = least(own, panels - 1);
  awaitEarlier();
  const int matrix = a.choices ? a.choices[blockIdx.x] : firstSlot / a.slots.padded;
  if (matrix < 0) return;

  const Offset tileBytes = (Offset)a.blocks * Format::InputBytes;
  Pointer<Byte> weights = job.weights + ((Offset)matrix * panels + panel) * a.blocks * Format::Bytes;
  Pointer<Byte> input = a.input + (Offset)blockIdx.x * StagedTiles * tileBytes, stages = as<Byte>(sharedFloats());
  const int panelAt = StagedTiles * S::TileBytes + warp() * S::PanelBytes, stageBytes = StagedTiles * S::TileBytes + warps * S::PanelBytes;
  float totals[StagedTiles][8] = {};
#pragma unroll 1
  for (int start = -S::Blocks, side = 0; start < a.blocks; start += S::Blocks, side = 1 - side) {
    Pointer<Byte> stage = stages + side * stageBytes, next = stages + (1 - side) * stageBytes;
    const int ahead = start + S::Blocks, count = least(S::Blocks, a.blocks - ahead);
    awaitCopies();
    syncBlock();
    if (count > 0) {
      S::copyPanel(next + panelAt, weights + (Offset)ahead * Format::Bytes, count);
      for (int tile = warp(); tile < StagedTiles; tile += warps) {
        S::copyTile(next + tile * S::TileBytes, input + (tile * tileBytes + ahead * Format::InputBytes), count);
      }
    }
    if (start < 0) continue;
    float sums[StagedTiles][8] = {};
#pragma unroll 1
    for (int block = 0; block < least(S::Blocks, a.blocks - start); block++) {
      Format::template addBlock<StagedPitch>(sums, a.levels, stage + (panelAt + block * S::BlockBytes), stage + block * Format::InputBytes, S::TileBytes);
    }
#pragma unroll
    for (int i = 0; i < 8 * StagedTiles; i++) totals[i / 8][i % 8] += sums[i / 8][i % 8];
  }

  const int firstRow = own * PanelRows + lane() / 4 * 4, inGroup = firstSlot % a.slots.padded;
  Pointer<float> rows = rowOf(job.out, a.slots, firstSlot) + firstRow;
#pragma unroll
  for (int i = 0; i < 2 * StagedTiles; i++) {
    const int slot = i / 2 * TileSlots + lane() % 4 * 2 + i % 2;
    if (inGroup + slot >= a.slots.count) continue;
    Pointer<float> out = rows + (Offset)slot * job.out.stride;
    Four v = slotOf(totals[i / 2], i % 2);
#pragma unroll
    for (int row = 0; row < 4; row++) {
      if (firstRow + row >= job.rows) continue;
      if (job.bias) v.v[row] += job.bias[matrix * job.rows + firstRow + row];
      if (job.add) v.v[row] += out[row];
    }
#pragma unroll
    for (int row = 0; row < 4; row++) {
      if (firstRow + row < job.rows) out[row] = v.v[row];
    }
  }
}
