// The product of one chunk of a quantized panel, for every layout that package panel describes.
// Lanes have their rows and slots as in floats.h. Sums within a block are exact integers.
#pragma once
#include "inputs.h"

// What formats of one layout differ in.
struct Levels {
  unsigned table[4];  // a signed byte for each code, or else
  unsigned lift;      // in each byte, what takes a code to its value plus 128
  float unit;         // what a block's D counts for
  int brain;          // D is a bfloat16
  int unused;
};

enum Minimum { NoMin, Mins, Nibbles };

typedef Vector<unsigned, 4> Words;  // one for each of a lane's rows

template <int Size, int Group, int Bits, Minimum Min, bool Table> struct Integers {
  static constexpr int Groups = Size / Group;
  static constexpr int VectorBytes = 4 * PanelRows;
  static constexpr int ScalesAt = (Min == NoMin ? 2 : 4) * PanelRows;
  static constexpr int MinsAt = ScalesAt + (Groups > 1 && Min != Nibbles ? Groups * PanelRows : 0);
  static constexpr int CodesAt = MinsAt + (Groups > 1 && Min != NoMin ? Groups * PanelRows : 0);
  static constexpr int Columns = Size, Bytes = CodesAt + Size / Unit * Bits * VectorBytes;
  static constexpr int InputBytes = inputBytesOf(Size, TileSlots);
  // The minimums then meet the input's sums, and not each of its bytes.
  static constexpr bool TakesSums = Min == Mins && Size == Chunk && Group == Unit;

  static DEVICE unsigned lookUp(const Levels& levels, unsigned codes) {
    unsigned nibbles = permuteBytes(codes | codes >> 4, 0, 0x4420);
    unsigned low = permuteBytes(levels.table[0], levels.table[1], nibbles & 0x7777);
    if (Bits < 4) return low;
    unsigned high = permuteBytes(levels.table[2], levels.table[3], nibbles & 0x7777);
    return permuteBytes(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
  }

  // Returns columns 4 × step to 4 × step + 3 of a unit, as signed bytes.
  template <int Pitch> static DEVICE Words valuesOf(const Levels& levels, Pointer<Byte> unit, unsigned step, int g) {
    Words out = {};
#pragma unroll
    for (int plane = 3; plane >= 0; plane--) {
      const int bits = 1 << plane, place = Bits & -2 * bits;
      if (!(Bits & bits)) continue;
      Words vector = as<Words>(unit + (place + step * bits / 8) * Pitch)[g];
      for (int row = 0; row < 4; row++) out.v[row] |= (vector.v[row] >> step * bits % 8 & ((1u << bits) - 1) * 0x01010101) << place;
    }
    for (int row = 0; row < 4; row++) {
      if (Table) out.v[row] = lookUp(levels, out.v[row]);
      else if (Min == NoMin) out.v[row] = (out.v[row] + levels.lift) ^ 0x80808080;
    }
    return out;
  }

  // A row's minimum is given in all four bytes, so that a product with it sums the inputs.
  static DEVICE void scalesOf(Pointer<Byte> block, int group, int g, int* scales, Words& mins) {
    for (int row = 0; row < 4; row++) scales[row] = 1, mins.v[row] = 0x01010101;
    if (Groups > 1 && Min != Nibbles) {
      unsigned four = as<unsigned>(block + (ScalesAt + group * PanelRows))[g];
      for (int row = 0; row < 4; row++) scales[row] = (signed char)(four >> 8 * row);
    }
    if (Groups > 1 && Min != NoMin && !TakesSums) {
      Vector<unsigned, 2> pairs = as<Vector<unsigned, 2>>(block + (MinsAt + (group & ~1) * PanelRows))[g];
      for (int row = 0; row < 4; row++) {
        unsigned both = permuteBytes(pairs.v[0], pairs.v[1], (2 * row + group % 2) * 0x1111);
        mins.v[row] = Min == Nibbles ? both >> 4 & 0x0f0f0f0f : both;
        if (Min == Nibbles) scales[row] = both & 15;
      }
    }
  }

  // Adds one group's products. Its second words count only if it is a whole unit.
  static DEVICE void addGroup(int* c, Words first, Words second, int row, unsigned x0, unsigned x1) {
    if (Group == Unit) addBytes32(c, first.v[row], first.v[row + 1], second.v[row], second.v[row + 1], x0, x1);
    else addBytes16(c, first.v[row], first.v[row + 1], x0);
  }

  // Lanes 0 and 1 of each four have the sums' low bytes, and the others their high ones.
  template <int Slots, int Tiles> static DEVICE void addMinima(int (&minima)[Tiles][8], Pointer<Byte> block, Pointer<Byte> input, Offset tileBytes) {
    const int g = lane() / 4, t = lane() % 4;
    Pointer<Vector<unsigned, 2>> pairs = as<Vector<unsigned, 2>>(block + (MinsAt + t % 2 * 4 * PanelRows));
    const Vector<unsigned, 2> first = pairs[g], second = pairs[8 + g];
    Words low, high;
    for (int row = 0; row < 4; row++) {
      const unsigned four = permuteBytes(first.v[row / 2], second.v[row / 2], row % 2 ? 0x7632 : 0x5410);
      low.v[row] = t < 2 ? four : 0, high.v[row] = t < 2 ? 0 : four;
    }
#pragma unroll
    for (int i = 0; i < Tiles; i++) {
      const unsigned x = as<unsigned>(input + (i * tileBytes + Slots * (Size + 4) + g % Slots * SumBytes))[t];
#pragma unroll
      for (int row = 0; row < 4; row += 2) {
        int* c = minima[i] + 2 * row;
        addBytes16(c, high.v[row], high.v[row + 1], x);
        for (int j = 0; j < 4; j++) c[j] *= 128;
        addBytes16(c, low.v[row], low.v[row + 1], x);
      }
    }
  }

  // The vectors of codes lie Pitch bytes apart. An input block has some Slots: if only one, it serves as all.
  template <int Pitch = VectorBytes, int Slots = TileSlots, int Tiles>
  static DEVICE void addBlock(float (&sums)[Tiles][8], const Levels& levels, Pointer<Byte> block, Pointer<Byte> input, Offset tileBytes) {
    const int g = lane() / 4, t = lane() % 4;
    int whole[Tiles][8] = {}, minima[Tiles][8] = {};
    if constexpr (TakesSums) addMinima<Slots>(minima, block, input, tileBytes);
#pragma unroll(Slots == 1 && Groups > 2 ? 2 : Groups)
    for (int group = 0; group < Groups; group++) {
      const int unit = group * Group / Unit;
      const unsigned step = Group == Unit ? 2 * t : group % 2 * 4 + t;
      Pointer<Byte> codes = block + (CodesAt + unit * Bits * Pitch);
      Words first = valuesOf<Pitch>(levels, codes, step, g), second = Group == Unit ? valuesOf<Pitch>(levels, codes, step + 1, g) : first, mins;
      int scales[4];
      scalesOf(block, group, g, scales, mins);
#pragma unroll
      for (int i = 0; i < Tiles; i++) {
        Pointer<Byte> in = input + (i * tileBytes + (unit * Slots + g % Slots) * Unit + 4 * step);
        Vector<unsigned, 2> x = {};
        if (Group == Unit) x = as<Vector<unsigned, 2>>(in)[0];
        else x.v[0] = as<unsigned>(in)[0];
#pragma unroll
        for (int row = 0; row < 4; row += 2) {
          int c[4] = {};
          addGroup(c, first, second, row, x.v[0], x.v[1]);
          for (int j = 0; j < 4; j++) whole[i][2 * row + j] += scales[row + j / 2] * c[j];
          if (Min != NoMin && !TakesSums) addGroup(minima[i] + 2 * row, mins, mins, row, x.v[0], x.v[1]);
        }
      }
    }
    typedef Vector<unsigned short, 4> Steps;
    Steps d = as<Steps>(block)[g], dMin = Min == NoMin ? d : as<Steps>(block + 2 * PanelRows)[g];
#pragma unroll
    for (int i = 0; i < Tiles; i++) {
      Pointer<float> scales = as<float>(input + (i * tileBytes + Slots * Size));
      const Vector<float, 2> scale = Slots == 1 ? Vector<float, 2>{scales[0], 0} : as<Vector<float, 2>>(scales)[t];
#pragma unroll
      for (int j = 0; j < 8; j++) {
        float step = Table && levels.brain ? floatOf((unsigned)d.v[j / 2] << 16) : fromHalf(d.v[j / 2]) * levels.unit;
        float v = step * whole[i][j];
        if (Min != NoMin) v = fmaf(-fromHalf(dMin.v[j / 2]), minima[i][j], v);
        sums[i][j] = fmaf(scale.v[j % 2], v, sums[i][j]);
      }
    }
  }
};
