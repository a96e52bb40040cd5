// Reductions, norms and the addressing of rows. Every sum has a fixed order.
#pragma once
#include <primitives.h>

#define KERNEL(name, threads, Arguments)      \
  DEVICE void name##Body(const Arguments& a); \
  EARLY_KERNEL(name, threads, Arguments) {    \
    startLater();                             \
    awaitEarlier();                           \
    name##Body(a);                            \
  }                                           \
  DEVICE void name##Body(const Arguments& a)

typedef unsigned char Byte;
typedef long long Offset;

constexpr int Lanes = 32;
constexpr int PanelRows = 32;  // as in package panel, whose layout the weights keep
constexpr int Unit = 32;       // columns
constexpr int Chunk = 256;     // columns that are summed alone, before the chunks are added in order
constexpr int TileSlots = 8;   // inputs that one instruction multiplies

template <class T, int N> struct alignas(sizeof(T) * N) Vector { T v[N]; };
typedef Vector<float, 4> Four;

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

// All of the block's threads must call it. Each of the first `threads` reads only the columns threadIdx.x + i × threads.
DEVICE Moments momentsOf(const Norm& n, Pointer<float> x, int threads) {
  if (!n.weight) return {0, 1};
  const int start = (int)threadIdx.x < threads ? threadIdx.x : n.width;
  float mean = 0, squares = 0;
  if (n.centred) {
#pragma unroll 1
    for (int i = start; i < n.width; i += threads) mean += x[i];
    mean = blockSum(mean) / n.width;
  }
  // The reads go in batches, so that they wait for memory together.
  constexpr int Batch = 12;
#pragma unroll 1
  for (int first = start; first < n.width; first += Batch * threads) {
    float v[Batch];
#pragma unroll
    for (int i = 0; i < Batch; i++) v[i] = first + i * threads < n.width ? x[first + i * threads] - mean : 0;
#pragma unroll
    for (int i = 0; i < Batch; i++) squares = fmaf(v[i], v[i], squares);
  }
  squares = blockSum(squares);
  // After an overflow the difference is NaN. A factor of 0 would look sound.
  return {mean, 1 / sqrtf(squares / n.width + n.epsilon) + (squares - squares)};
}

DEVICE Moments momentsOf(const Norm& n, Pointer<float> x) { return momentsOf(n, x, blockDim.x); }

// A norm's constants for one column.
struct Affine {
  float weight, bias;
};

DEVICE Affine affineOf(const Norm& n, int column) {
  const bool covered = n.weight && column < n.width;
  return {covered ? n.weight[column] : 1, covered && n.bias ? n.bias[column] : 0};
}

DEVICE float normed(const Norm& n, Moments m, float v, int column, Affine own) {
  if (!n.weight || column >= n.width) return v;
  v = (v - m.mean) * m.factor * own.weight;
  return n.bias ? v + own.bias : v;
}

DEVICE float normed(const Norm& n, Moments m, float v, int column) { return normed(n, m, v, column, affineOf(n, column)); }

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
