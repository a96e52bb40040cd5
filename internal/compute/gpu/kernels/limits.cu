// Loops that only read memory or only multiply, to measure what a card can do.
#include "common.h"

struct Limit {
  Pointer<Vector<unsigned, 4>> memory;
  Offset count;  // of those vectors, or of turns
};

// Each writes only on a condition that does not come about, which keeps its work from being removed.
KERNEL(stream, 256, Limit) {
  unsigned seen = 0;
#pragma unroll 8
  for (Offset i = blockIdx.x * blockDim.x + threadIdx.x; i < a.count; i += gridDim.x * blockDim.x) {
    Vector<unsigned, 4> four = a.memory[i];
    seen |= four.v[0] | four.v[1] | four.v[2] | four.v[3];
  }
  if (seen == 1) a.memory[0] = {};
}

KERNEL(spin_integers, 256, Limit) {
  int sums[4][4] = {};
  for (Offset turn = 0; turn < a.count; turn++) {
    for (unsigned i = 0; i < 4; i++) addBytes32(sums[i], i, i, i, i, threadIdx.x & 2, 0);
  }
  if (sums[0][0] + sums[1][0] + sums[2][0] + sums[3][0] == 1) a.memory[0] = {};
}

KERNEL(spin_floats, 256, Limit) {
  float sums[4][4] = {};
  for (Offset turn = 0; turn < a.count; turn++) {
    for (unsigned i = 0; i < 4; i++) addTF32(sums[i], i << 28, i << 28, i << 28, i << 28, threadIdx.x << 23, 0);
  }
  if (sums[0][0] + sums[1][0] + sums[2][0] + sums[3][0] < 0) a.memory[0] = {};
}
