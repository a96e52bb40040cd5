// A product's input on its way in: a norm or an activation, and the rounding to bytes. A lane takes 8 columns.
#pragma once
#include "common.h"

enum Activation { Identity, SiLU, GELU, ExactGELU, SquaredReLU, ClampedSiLU, ClampedPlusOne };

// The constants of gpt-oss's SwiGLU.
constexpr float SwiGLULimit = 7, SwiGLUAlpha = 1.702f;

DEVICE float activate(int activation, float v) {
  if (activation == Identity) return v;
  if (activation == ExactGELU) return v / 2 * erfcf(-v * 0.70710678f);
  // The comparisons keep a NaN.
  if (activation == SquaredReLU) return v < 0 ? 0 : v * v;
  if (activation >= ClampedSiLU && v > SwiGLULimit) v = SwiGLULimit;
  if (activation == ClampedPlusOne) return (v < -SwiGLULimit ? -SwiGLULimit : v) + 1;
  if (activation == ClampedSiLU) return v / (1 + expf(-SwiGLUAlpha * v));
  float argument = activation == SiLU ? v : 1.59576912f * v * (1 + 0.044715f * v * v);
  return v / (1 + expf(-argument));
}

struct Eight {
  float v[8];
};

// Only the usual activation is unrolled. The values take turns at the others, which keeps the code in the cache.
DEVICE void activateAll(int activation, Eight& x) {
  if (activation == Identity) return;
  if (activation == SiLU) {
#pragma unroll
    for (int i = 0; i < 8; i++) x.v[i] = activate(SiLU, x.v[i]);
    return;
  }
#pragma unroll 1
  for (int turn = 0; turn < 8; turn++) {
    const float done = activate(activation, x.v[0]);
#pragma unroll
    for (int i = 0; i < 7; i++) x.v[i] = x.v[i + 1];
    x.v[7] = done;
  }
}

// Returns zeros past the end. Aligned says that the row begins on 16 bytes, and that the end is a multiple of 8.
template <bool Aligned> DEVICE Eight eightOf(Pointer<float> row, int first, int end) {
  Eight out = {};
  if (!row || first >= end) return out;
  if (Aligned) {
    const Four low = as<Four>(row + first)[0], high = as<Four>(row + first)[1];
    for (int i = 0; i < 4; i++) out.v[i] = low.v[i], out.v[4 + i] = high.v[i];
    return out;
  }
#pragma unroll
  for (int i = 0; i < 8; i++) out.v[i] = first + i < end ? row[first + i] : 0;
  return out;
}

// What is done to a row. The factor multiplies its activation.
struct Feed {
  Pointer<float> factor;
  Norm norm;
  int columns, activation, factorActivation, aligned;
};

// Some columns of all that a Feed reads. They are fetched together, so that they wait for memory once.
struct Fetched {
  Eight x, factors, weights, biases;
};

template <bool Aligned> DEVICE Fetched fetch(const Feed& f, Pointer<float> x, Pointer<float> factors, int first) {
  return {eightOf<Aligned>(x, first, f.columns), eightOf<Aligned>(factors, first, f.columns),
          eightOf<Aligned>(f.norm.weight, first, f.norm.width), eightOf<Aligned>(f.norm.bias, first, f.norm.width)};
}

DEVICE Eight fed(const Feed& f, Moments moments, Fetched in, int first) {
#pragma unroll
  for (int i = 0; i < 8; i++) in.x.v[i] = normed(f.norm, moments, in.x.v[i], first + i, {in.weights.v[i], in.biases.v[i]});
  activateAll(f.activation, in.x);
  if (!f.factor) return in.x;
  activateAll(f.factorActivation, in.factors);
#pragma unroll
  for (int i = 0; i < 8; i++) in.x.v[i] *= in.factors.v[i];
  return in.x;
}

// The sum of a norm's squares is shared out among this many threads, whichever kernel takes it.
DEVICE int normThreadsOf(const Feed& f) { return least(256, (f.columns + Chunk - 1) / Chunk * Lanes); }

// An input block of some slots is [unit][slot][Unit] signed bytes, and then each slot's scale. A block of a whole
// chunk then has each slot's sums over the units, as 8 low bytes and 8 high ones that count 128 times.
constexpr int SumBytes = 16;
constexpr DEVICE int inputBytesOf(int size, int slots) { return (slots * (size + 4 + (size == Chunk ? SumBytes : 0)) + 7) / 8 * 8; }

// Rounds a lane's columns into one slot of a row of blocks. The whole warp must call it.
DEVICE void roundInto(Pointer<Byte> blocks, int size, int slots, int slot, const Eight& x, int first, int columns) {
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) largest = most(largest, magnitude(x.v[i]));
  const float scale = byteScale(largest, size / 8), inverse = 1 / scale;
  Vector<signed char, 8> codes;
  int sum = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) codes.v[i] = nearest(x.v[i] * inverse), sum += codes.v[i];
  sum += shuffleXor(sum, 1);
  sum += shuffleXor(sum, 2);
  if (first >= columns) return;
  Pointer<Byte> block = blocks + first / size * inputBytesOf(size, slots);
  const int unit = first % size / Unit;
  as<Vector<signed char, 8>>(block + ((unit * slots + slot) * Unit + first % Unit))[0] = codes;
  if (first % size == 0) as<float>(block + slots * size)[slot] = scale;
  if (size != Chunk || first % Unit != 0) return;
  Pointer<Byte> sums = block + (slots * (size + 4) + slot * SumBytes + unit);
  sums[0] = sum & 127, sums[SumBytes / 2] = sum >> 7;
}
