// Reductions, norms and the addressing of rows. Every sum has a fixed order.
#pragma once
#include <primitives.h>

typedef unsigned char Byte;
typedef long long Offset;

constexpr int Lanes = 32;
constexpr int PanelRows = 32;  // as in package panel, whose layout the weights keep
constexpr int Unit = 32;       // columns
constexpr int Chunk = 256;     // columns that are summed alone, before the chunks are added in order
constexpr int TileSlots = 8;   // inputs that one instruction multiplies

template <class T, int N> struct alignas(sizeof(T) * N) Vector { T v[N]; };

DEVICE int lane() { return threadIdx.x % Lanes; }
DEVICE int warp() { return threadIdx.x / Lanes; }
DEVICE int least(int x, int y) { return x < y ? x : y; }
DEVICE int most(int x, int y) { return x > y ? x : y; }
DEVICE int unitsOf(int width) { return (width + Unit - 1) / Unit; }
DEVICE float never() { return floatOf(0xff800000); }

DEVICE float warpSum(float v) {
  for (int lanes = Lanes / 2; lanes > 0; lanes /= 2) v += floatOf(shuffleXor(bitsOf(v), lanes));
  return v;
}

DEVICE float warpMaximum(float v) {
  for (int lanes = Lanes / 2; lanes > 0; lanes /= 2) v = fmaxf(v, floatOf(shuffleXor(bitsOf(v), lanes)));
  return v;
}

// Magnitudes are compared as integers, so that a NaN wins and shows in the result.
DEVICE unsigned magnitude(float v) { return bitsOf(v) & 0x7fffffff; }

// Returns the scale that brings the largest magnitude of some neighbouring lanes to 127.
DEVICE float byteScale(unsigned largest, int together) {
  for (int lanes = together / 2; lanes > 0; lanes /= 2) largest = most(largest, shuffleXor(largest, lanes));
  return floatOf(most(largest, bitsOf(1e-30f))) / 127;
}

// Uses the first ReductionFloats of shared memory.
constexpr int ReductionFloats = 32;
DEVICE float blockSum(float v) {
  Pointer<float> sums = sharedFloats();
  v = warpSum(v);
  syncBlock();
  if (lane() == 0) sums[warp()] = v;
  syncBlock();
  float total = 0;
  for (unsigned i = 0; i < blockDim.x / Lanes; i++) total += sums[i];
  return total;
}

// An RMS norm, or if centred a layer norm. Without a weight it changes nothing.
struct Norm {
  Pointer<float> weight, bias;
  float epsilon;
  int width, centred, unused;
};

struct Moments {
  float mean, factor;
};

// All of the block's threads must call it. Each reads only the columns threadIdx.x + i × blockDim.x.
DEVICE Moments momentsOf(const Norm& n, Pointer<float> x) {
  if (!n.weight) return {0, 1};
  float mean = 0, squares = 0;
  if (n.centred) {
    for (int i = threadIdx.x; i < n.width; i += blockDim.x) mean += x[i];
    mean = blockSum(mean) / n.width;
  }
  for (int i = threadIdx.x; i < n.width; i += blockDim.x) squares = fmaf(x[i] - mean, x[i] - mean, squares);
  squares = blockSum(squares);
  // After an overflow the difference is NaN. A factor of 0 would look sound.
  return {mean, 1 / sqrtf(squares / n.width + n.epsilon) + (squares - squares)};
}

DEVICE float normed(const Norm& n, Moments m, float v, int column) {
  if (!n.weight || column >= n.width) return v;
  v = (v - m.mean) * m.factor * n.weight[column];
  return n.bias ? v + n.bias[column] : v;
}

// A product's inputs and outputs are numbered as slots. A group (a head, or else the whole) has
// `padded` of them, of which the first `count` are in use.
struct Slots {
  int padded, count;
};

struct Rows {
  Pointer<float> start;
  int stride, groupStride;
};

DEVICE Pointer<float> rowOf(const Rows& rows, Slots slots, int slot) {
  return rows.start + ((Offset)(slot % slots.padded) * rows.stride + (Offset)(slot / slots.padded) * rows.groupStride);
}
