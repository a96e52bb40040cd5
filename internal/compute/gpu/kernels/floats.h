// Products of float tiles on the tensor cores, nearly as exact as float32: a value is split into two TF32.
// Calibration needs less, and rounds each value to bfloat16, which takes a quarter or a sixth of the instructions.
//
// A tile is [Unit columns][PanelRows]. Lane (g, t) takes its rows 4g to 4g + 3, so that it reads them
// at once, and ends with sums[2 × row + slot] for those rows and slots 2t and 2t + 1.
#pragma once
#include "common.h"

struct Singles {
  static constexpr int Bytes = 4 * Unit * PanelRows;
  static constexpr bool FitsTF32 = false;
  static DEVICE Four four(Pointer<Byte> tile, int column, int g) { return as<Four>(tile)[column * 8 + g]; }
};

template <bool Brain> struct Halves {
  static constexpr int Bytes = 2 * Unit * PanelRows;
  static constexpr bool FitsTF32 = true;
  static DEVICE Four four(Pointer<Byte> tile, int column, int g) {
    Vector<unsigned short, 4> h = as<Vector<unsigned short, 4>>(tile)[column * 8 + g];
    Four out;
    for (int i = 0; i < 4; i++) out.v[i] = Brain ? floatOf((unsigned)h.v[i] << 16) : fromHalf(h.v[i]);
    return out;
  }
};

// 32 scales in half precision, for the rows or else for the columns, and then a byte for each value.
template <bool ByRow> struct ScaledBytes {
  static constexpr int Bytes = 2 * Unit + Unit * PanelRows;
  static constexpr bool FitsTF32 = false;
  static DEVICE Four four(Pointer<Byte> tile, int column, int g) {
    Vector<signed char, 4> codes = as<Vector<signed char, 4>>(tile + 2 * Unit)[column * 8 + g];
    Four out;
    for (int i = 0; i < 4; i++) out.v[i] = codes.v[i] * fromHalf(as<unsigned short>(tile)[ByRow ? 4 * g + i : column]);
    return out;
  }
};

struct Split {
  unsigned high, low;
};

template <bool Fits> DEVICE Split split(float v) {
  if (Fits) return {bitsOf(v), 0};
  unsigned high = toTF32(v);
  return {high, toTF32(v - floatOf(high))};
}

// Adds the products of two columns of a lane's four rows with one slot's inputs there.
template <bool Fits> DEVICE void addColumns(float* sums, Four first, Four second, float x0, float x1) {
  Split b0 = split<false>(x0), b1 = split<false>(x1);
#pragma unroll
  for (int row = 0; row < 4; row += 2) {
    Split a0 = split<Fits>(first.v[row]), a1 = split<Fits>(first.v[row + 1]);
    Split a2 = split<Fits>(second.v[row]), a3 = split<Fits>(second.v[row + 1]);
    if (!Fits) addTF32(sums + 2 * row, a0.low, a1.low, a2.low, a3.low, b0.high, b1.high);
    addTF32(sums + 2 * row, a0.high, a1.high, a2.high, a3.high, b0.low, b1.low);
    addTF32(sums + 2 * row, a0.high, a1.high, a2.high, a3.high, b0.high, b1.high);
  }
}

// Is addColumns for four columns, in bfloat16.
DEVICE void addRounded(float* sums, const Four (&w)[4], Four x) {
  const unsigned b0 = toBF16Pair(x.v[0], x.v[1]), b1 = toBF16Pair(x.v[2], x.v[3]);
#pragma unroll
  for (int row = 0; row < 4; row += 2) {
    addBF16(sums + 2 * row, toBF16Pair(w[0].v[row], w[1].v[row]), toBF16Pair(w[0].v[row + 1], w[1].v[row + 1]),
            toBF16Pair(w[2].v[row], w[3].v[row]), toBF16Pair(w[2].v[row + 1], w[3].v[row + 1]), b0, b1);
  }
}

// Adds the product of a tile, or of its transpose, with a unit of each slot's input. x is that of the first.
template <class Tile, bool Transposed = false, bool Rounded = false, int Tiles>
DEVICE void addUnit(float (&sums)[Tiles][8], Pointer<Byte> tile, Pointer<float> x, int slotStride, Offset tileStride) {
  int g = lane() / 4, t = lane() % 4;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int column = 8 * t + 4 * half;
    Four w[4];
    if (Transposed) {
#pragma unroll
      for (int row = 0; row < 4; row++) {
        Four across = Tile::four(tile, 4 * g + row, column / 4);
#pragma unroll
        for (int i = 0; i < 4; i++) w[i].v[row] = across.v[i];
      }
    } else {
      for (int i = 0; i < 4; i++) w[i] = Tile::four(tile, column + i, g);
    }
#pragma unroll
    for (int i = 0; i < Tiles; i++) {
      Four in = as<Four>(x + (i * tileStride + g * slotStride + column))[0];
      if (Rounded) {
        addRounded(sums[i], w, in);
        continue;
      }
      addColumns<Tile::FitsTF32>(sums[i], w[0], w[1], in.v[0], in.v[1]);
      addColumns<Tile::FitsTF32>(sums[i], w[2], w[3], in.v[2], in.v[3]);
    }
  }
}

// Returns the four rows of slot 2t + which.
DEVICE Four slotOf(const float* sums, int which) { return {{sums[which], sums[2 + which], sums[4 + which], sums[6 + which]}}; }
