// A chunk of a quantized panel, or of a tile's input, on its way to shared memory.
#pragma once
#include "integers.h"

// In shared memory a vector of codes is followed by a gap, so that neighbouring vectors begin in other banks.
constexpr int StagedPitch = 160;

template <class Format> struct Stage {
  static constexpr int Blocks = Chunk / Format::Columns, Vectors = (Format::Bytes - Format::CodesAt) / Format::VectorBytes;
  static constexpr int BlockBytes = Format::CodesAt + Vectors * StagedPitch;
  static constexpr int PanelBytes = Blocks * BlockBytes, TileBytes = Blocks * Format::InputBytes;

  // A whole warp makes each copy.
  static DEVICE void copyPanel(Pointer<Byte> to, Pointer<Byte> from, int blocks) {
#pragma unroll 1
    for (int block = 0; block < blocks; block++, to = to + BlockBytes, from = from + Format::Bytes) {
#pragma unroll
      for (int first = 0; first < Format::CodesAt; first += 16 * Lanes) {
        const int at = first + 16 * lane();
        if (at < Format::CodesAt) copyAsync(to + at, from + at);
      }
#pragma unroll
      for (int first = 0; first < Vectors; first += 4) {
        const int vector = first + lane() / 8, at = Format::CodesAt + 16 * (lane() % 8);
        if (Vectors % 4 == 0 || vector < Vectors) copyAsync(to + (at + vector * StagedPitch), from + (at + vector * Format::VectorBytes));
      }
    }
  }

  static DEVICE void copyTile(Pointer<Byte> to, Pointer<Byte> from, int blocks) {
#pragma unroll
    for (int first = 0; first < TileBytes; first += 16 * Lanes) {
      const int at = first + 16 * lane();
      if (at < blocks * Format::InputBytes) copyAsync(to + at, from + at);
    }
  }
};
