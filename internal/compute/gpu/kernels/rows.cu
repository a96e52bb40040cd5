// The steps between products, each a block for a row.
#include "inputs.h"

struct Prepare {
  Rows x;              // the feed's factors lie as it does
  Pointer<int> picks;  // each slot's row of x, or -1
  Pointer<Byte> out;
  Feed feed;
  Slots slots;
  int size, unused;  // of a block of bytes, 0 for floats in tiles, or -1 for floats in rows
};

// Takes slot blockIdx.x through a norm or an activation, and lays it out as a product's input. A warp has one chunk.
KERNEL(prepare, 256, Prepare) {
  const Feed& f = a.feed;
  const int slot = blockIdx.x, picked = a.picks ? a.picks[slot] : slot;
  if (picked < 0 || slot % a.slots.padded >= a.slots.count) return;
  Pointer<float> x = a.picks ? a.x.start + (Offset)picked * a.x.stride : rowOf(a.x, a.slots, slot);
  Pointer<float> factors = f.factor ? f.factor + (Offset)slot * a.x.stride : f.factor;
  const int first = 8 * (blockIdx.y * blockDim.x + threadIdx.x), units = unitsOf(f.columns);
  const Fetched in = f.aligned ? fetch<true>(f, x, factors, first) : fetch<false>(f, x, factors, first);
  const Eight v = fed(f, momentsOf(f.norm, x), in, first);
  if (a.size < 0) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (first + i < f.columns) as<float>(a.out)[(Offset)slot * f.columns + first + i] = v.v[i];
    }
    return;
  }
  const Offset tile = slot / TileSlots;
  const int member = slot % TileSlots;
  if (a.size == 0) {
    Pointer<float> out = as<float>(a.out) + (((tile * units + first / Unit) * TileSlots + member) * Unit + first % Unit);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (first < units * Unit) out[i] = first + i < f.columns ? v.v[i] : 0;
    }
    return;
  }
  roundInto(a.out + tile * (f.columns / a.size) * inputBytesOf(a.size, TileSlots), a.size, TileSlots, member, v, first, f.columns);
}

struct Finish {
  Pointer<float> hidden, out;  // without the first, it ends with the sum of the outputs
  // Each token has `used` experts: their slots in outputs, and their weights.
  Pointer<float> outputs, weights;
  Pointer<int> slots;
  Pointer<float> remove, add;  // steering's directions
  Norm output, stream;
  int width, used;
  int dense;  // out has a dense network's output, and is not only scratch
  float removeScale;
  float scale;  // of the sum of the networks' outputs
  int unused;
};

// Ends half a block for token blockIdx.x. A thread keeps to its own columns.
KERNEL(finish, 256, Finish) {
  Pointer<float> hidden = a.hidden + (Offset)blockIdx.x * a.width, out = a.out + (Offset)blockIdx.x * a.width;
  for (int i = threadIdx.x; i < a.width; i += blockDim.x) {
    float v = a.dense ? out[i] : 0;
    for (int pair = blockIdx.x * a.used; pair < ((int)blockIdx.x + 1) * a.used; pair++) {
      v = fmaf(a.weights[pair], a.outputs[(Offset)a.slots[pair] * a.width + i], v);
    }
    out[i] = v * a.scale;
  }
  if (!a.hidden) return;
  Moments moments = momentsOf(a.output, out);
  float along = 0;
  for (int i = threadIdx.x; i < a.width; i += blockDim.x) {
    out[i] = normed(a.output, moments, out[i], i);
    if (a.remove) along = fmaf(a.remove[i], out[i], along);
  }
  if (a.remove) along = blockSum(along) * a.removeScale;
  for (int i = threadIdx.x; i < a.width; i += blockDim.x) hidden[i] += a.remove ? fmaf(-along, a.remove[i], out[i]) : out[i];
  moments = momentsOf(a.stream, hidden);
  for (int i = threadIdx.x; i < a.width; i += blockDim.x) {
    float v = normed(a.stream, moments, hidden[i], i);
    hidden[i] = a.add ? v + a.add[i] : v;
  }
}

struct Multiply {
  Pointer<float> x, factors;
  int width, factorWidth;  // the second is the first, or 1, or 0 if all rows have one factor
  int gate, unused;        // the factors go through a sigmoid
};

KERNEL(multiply_rows, 256, Multiply) {
  for (int i = threadIdx.x; i < a.width; i += blockDim.x) {
    const float factor = a.factors[(Offset)blockIdx.x * a.factorWidth + (a.factorWidth > 1 ? i : 0)];
    a.x[(Offset)blockIdx.x * a.width + i] *= a.gate ? 1 / (1 + expf(-factor)) : factor;
  }
}

struct NormGroups {
  Rows x;
  Norm norm;
  int weightStride, unused;  // from one group's weights to the next's
};

// Normalizes group blockIdx.y of row blockIdx.x.
KERNEL(norm_groups, 256, NormGroups) {
  Pointer<float> x = a.x.start + ((Offset)blockIdx.x * a.x.stride + blockIdx.y * a.x.groupStride);
  Norm norm = a.norm;
  norm.weight = norm.weight + blockIdx.y * a.weightStride;
  const Moments moments = momentsOf(norm, x);
  for (int i = threadIdx.x; i < norm.width; i += blockDim.x) x[i] = normed(norm, moments, x[i], i);
}

struct Hadamard {
  Pointer<float> rows, signs;  // without signs, all are 1
  int width, size;
};

// Multiplies block blockIdx.y of row blockIdx.x by its signs, and then by the normalized Walsh-Hadamard matrix.
KERNEL(hadamard, 256, Hadamard) {
  const int first = blockIdx.y * a.size;
  Pointer<float> x = a.rows + ((Offset)blockIdx.x * a.width + first), values = sharedFloats();
  for (int i = threadIdx.x; i < a.size; i += blockDim.x) values[i] = a.signs ? x[i] * a.signs[first + i] : x[i];
  for (int stride = 1; stride < a.size; stride *= 2) {
    syncBlock();
    for (int pair = threadIdx.x; pair < a.size / 2; pair += blockDim.x) {
      const int i = 2 * pair - (pair & (stride - 1));
      const float low = values[i], high = values[i + stride];
      values[i] = low + high, values[i + stride] = low - high;
    }
  }
  syncBlock();
  const float scale = 1 / sqrtf(a.size);
  for (int i = threadIdx.x; i < a.size; i += blockDim.x) x[i] = values[i] * scale;
}

struct CopyRows {
  Pointer<float> to, from;
  Offset toStride, fromStride;
  int width, unused;
};

KERNEL(copy_rows, 256, CopyRows) {
  for (int i = threadIdx.x; i < a.width; i += blockDim.x) a.to[blockIdx.x * a.toStride + i] = a.from[blockIdx.x * a.fromStride + i];
}
