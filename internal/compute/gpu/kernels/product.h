// Matrix products. A block takes one panel and one or four tiles of slots. Its warps take a chunk of
// the columns each, and the chunks are added in order, so an output's bits depend on neither count.
#pragma once
#include "floats.h"
#include "integers.h"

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

template <class Format, int Tiles> DEVICE void multiply(const Product& a) {
  constexpr int Outputs = Tiles * TileSlots * PanelRows, ChunkBlocks = Chunk / Format::Columns;
  const Job job = blockIdx.z == 0 ? a.jobs[0] : blockIdx.z == 1 ? a.jobs[1] : a.jobs[2];
  const int panels = unitsOf(job.rows), firstSlot = blockIdx.x * Tiles * TileSlots;
  const int matrix = a.choices ? a.choices[blockIdx.x] : firstSlot / a.slots.padded;
  if ((int)blockIdx.y >= panels || matrix < 0) return;

  const Offset tileBytes = (Offset)a.blocks * Format::InputBytes;
  Pointer<Byte> panel = job.weights + ((Offset)matrix * panels + blockIdx.y) * a.blocks * Format::Bytes;
  Pointer<Byte> input = a.input + (Offset)blockIdx.x * Tiles * tileBytes;
  Pointer<float> totals = sharedFloats(), parts = totals + Outputs;  // [slot][row], and the same for each warp
  const int warps = blockDim.x / Lanes, chunks = (a.blocks + ChunkBlocks - 1) / ChunkBlocks;
  for (int first = 0; first < chunks; first += warps) {
    float sums[Tiles][8] = {};
    const int start = (first + warp()) * ChunkBlocks, end = least(a.blocks, start + ChunkBlocks);
#pragma unroll(Tiles == 1 && ChunkBlocks > 1 ? 4 : 1)
    for (int block = start; block < end; block++) {
      Format::addBlock(sums, a.levels, panel + (Offset)block * Format::Bytes, input + (Offset)block * Format::InputBytes, tileBytes);
    }
#pragma unroll
    for (int i = 0; i < 2 * Tiles; i++) {
      int slot = i / 2 * TileSlots + lane() % 4 * 2 + i % 2;
      as<Four>(parts + (warp() * Outputs + slot * PanelRows))[lane() / 4] = slotOf(sums[i / 2], i % 2);
    }
    syncBlock();
#pragma unroll 1
    for (int i = threadIdx.x; i < Outputs; i += blockDim.x) {
      float total = first == 0 ? 0 : totals[i];
      for (int part = 0; part < least(warps, chunks - first); part++) total += parts[part * Outputs + i];
      totals[i] = total;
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

// Each layout is a module of its own, so that the driver compiles only those that a model has.
#define LAYOUT(name, ...)                                                    \
  KERNEL(narrow_##name, 512, Product) { multiply<__VA_ARGS__, 1>(a); } \
  KERNEL(wide_##name, 256, Product) { multiply<__VA_ARGS__, 4>(a); }
