// Matrix products. A block takes one panel and one or four tiles of slots. Its warps take a chunk of
// the columns each, and the chunks are added in order, so an output's bits depend on neither count.
#pragma once
#include "floats.h"
#include "stage.h"

// A tile's input block is [slot][Unit] floats.
template <class Tile, bool Rounded = false> struct Floats {
  static constexpr int Columns = Unit, Bytes = Tile::Bytes, InputBytes = 4 * TileSlots * Unit;

  template <int Tiles>
  static DEVICE void addBlock(float (&sums)[Tiles][8], const Levels&, Pointer<Byte> block, Pointer<Byte> input, Offset tileBytes) {
    addUnit<Tile, false, Rounded>(sums, block, as<float>(input), Unit, tileBytes / 4);
  }
};

struct Job {
  Pointer<Byte> weights;
  Pointer<float> bias;
  Rows out;
  int rows, add;
};

struct Product {
  Job jobs[3];  // by blockIdx.z
  Pointer<Byte> input;
  // The matrix of a stack that each blockIdx.x takes, or -1. Without it, that of the slots' group.
  Pointer<int> choices;
  Slots slots;
  int blocks, unused;  // in a row
  Levels levels;
};

DEVICE Job jobOf(const Job (&jobs)[3], unsigned index) { return index == 0 ? jobs[0] : index == 1 ? jobs[1] : jobs[2]; }

// Adds the products of a chunk's blocks, straight from global memory.
struct Direct {
  template <class Format, int Tiles> static constexpr DEVICE int warpFloats() { return Tiles * TileSlots * PanelRows; }

  template <class Format, int Tiles>
  static DEVICE void addChunk(float (&sums)[Tiles][8], const Levels& levels, Pointer<Byte> weights, Pointer<Byte> input, int blocks, Offset tileBytes, Pointer<Byte>) {
#pragma unroll(Tiles == 1 && Format::Columns < Chunk ? 4 : 1)
    for (int block = 0; block < blocks; block++) {
      Format::addBlock(sums, levels, weights + block * Format::Bytes, input + block * Format::InputBytes, tileBytes);
    }
  }
};

// Is Direct by way of the warp's shared memory. Several tiles leave too few registers to have all reads under way at once.
struct Copied {
  template <class Format, int Tiles> static constexpr DEVICE int warpFloats() { return (Stage<Format>::PanelBytes + Tiles * Stage<Format>::TileBytes) / 4; }

  template <class Format, int Tiles>
  static DEVICE void addChunk(float (&sums)[Tiles][8], const Levels& levels, Pointer<Byte> weights, Pointer<Byte> input, int blocks, Offset tileBytes, Pointer<Byte> stage) {
    typedef Stage<Format> S;
    if (blocks <= 0) return;
    Pointer<Byte> tiles = stage + S::PanelBytes;
    S::copyPanel(stage, weights, blocks);
#pragma unroll 1
    for (int tile = 0; tile < Tiles; tile++) S::copyTile(tiles + tile * S::TileBytes, input + tile * tileBytes, blocks);
    awaitCopies();
    syncWarp();
#pragma unroll 1
    for (int block = 0; block < blocks; block++) {
      Format::template addBlock<StagedPitch>(sums, levels, stage + block * S::BlockBytes, tiles + block * Format::InputBytes, S::TileBytes);
    }
    syncWarp();
  }
};

template <class Format, int Tiles, class Way> DEVICE void multiply(const Product& a) {
  constexpr int Outputs = Tiles * TileSlots * PanelRows, ChunkBlocks = Chunk / Format::Columns;
  constexpr int WarpFloats = Way::template warpFloats<Format, Tiles>();
  startLater();
  const Job job = jobOf(a.jobs, blockIdx.z);
  const int panels = unitsOf(job.rows), firstSlot = blockIdx.x * Tiles * TileSlots, panelBytes = a.blocks * Format::Bytes;
  if ((int)blockIdx.y >= panels) return;
  if (!a.choices && blockIdx.x == 0 && threadIdx.x == 0) prefetch(job.weights + (Offset)blockIdx.y * panelBytes, panelBytes);
  awaitEarlier();
  const int matrix = a.choices ? a.choices[blockIdx.x] : firstSlot / a.slots.padded;
  if (matrix < 0) return;

  const Offset tileBytes = (Offset)a.blocks * Format::InputBytes;
  Pointer<Byte> panel = job.weights + ((Offset)matrix * panels + blockIdx.y) * panelBytes;
  Pointer<Byte> input = a.input + (Offset)blockIdx.x * Tiles * tileBytes;
  // The totals are [slot][row]. Each warp's room ends up with the same for its chunk.
  Pointer<float> totals = sharedFloats(), parts = totals + Outputs, room = parts + warp() * WarpFloats;
  const int warps = blockDim.x / Lanes, chunks = (a.blocks + ChunkBlocks - 1) / ChunkBlocks;
  for (int first = 0; first < chunks; first += warps) {
    float sums[Tiles][8] = {};
    const int start = (first + warp()) * ChunkBlocks, count = least(ChunkBlocks, a.blocks - start);
    Way::template addChunk<Format>(sums, a.levels, panel + start * Format::Bytes, input + start * Format::InputBytes, count, tileBytes, as<Byte>(room));
#pragma unroll
    for (int i = 0; i < 2 * Tiles; i++) {
      int slot = i / 2 * TileSlots + lane() % 4 * 2 + i % 2;
      as<Four>(room + slot * PanelRows)[lane() / 4] = slotOf(sums[i / 2], i % 2);
    }
    syncBlock();
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < Outputs; i += 4 * blockDim.x) {
      Four total = first == 0 ? Four{} : as<Four>(totals + i)[0];
      for (int part = 0; part < least(warps, chunks - first); part++) {
        const Four next = as<Four>(parts + (part * WarpFloats + i))[0];
        for (int j = 0; j < 4; j++) total.v[j] += next.v[j];
      }
      as<Four>(totals + i)[0] = total;
    }
    syncBlock();
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < Outputs; i += blockDim.x) {
    int slot = firstSlot + i / PanelRows, row = blockIdx.y * PanelRows + i % PanelRows;
    if (row >= job.rows || slot % a.slots.padded >= a.slots.count) continue;
    Pointer<float> out = rowOf(job.out, a.slots, slot);
    float v = totals[i];
    // The matrix's number is found again, since no register is left to keep it in.
    if (job.bias) v += job.bias[(a.choices ? a.choices[blockIdx.x] : slot / a.slots.padded) * job.rows + row];
    out[row] = job.add ? out[row] + v : v;
  }
}
