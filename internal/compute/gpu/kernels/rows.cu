// The steps between products, each a block for a row.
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

struct Prepare {
  Rows x;
  Pointer<float> factor;  // lies as x does, and multiplies its activation
  Pointer<int> picks;     // each slot's row of x, or -1
  Pointer<Byte> out;
  Norm norm;
  Slots slots;
  int columns, activation;
  int size;  // of a block of bytes, 0 for floats in tiles, or -1 for floats in rows
  int factorActivation;
};

// Takes slot blockIdx.x through a norm or an activation, and lays it out as a product's input.
// A warp has one chunk, and a lane 8 columns.
KERNEL(prepare, 256, Prepare) {
  const int slot = blockIdx.x, picked = a.picks ? a.picks[slot] : slot;
  if (picked < 0 || slot % a.slots.padded >= a.slots.count) return;
  Pointer<float> x = a.picks ? a.x.start + (Offset)picked * a.x.stride : rowOf(a.x, a.slots, slot);
  const Moments moments = momentsOf(a.norm, x);
  const int first = 8 * (blockIdx.y * blockDim.x + threadIdx.x), units = unitsOf(a.columns);
  float v[8] = {};
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    if (first + i >= a.columns) continue;
    v[i] = activate(a.activation, normed(a.norm, moments, x[first + i], first + i));
    if (a.factor) v[i] *= activate(a.factorActivation, a.factor[(Offset)slot * a.x.stride + first + i]);
    largest = most(largest, magnitude(v[i]));
  }
  if (a.size < 0) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (first + i < a.columns) as<float>(a.out)[(Offset)slot * a.columns + first + i] = v[i];
    }
    return;
  }
  const Offset tile = slot / TileSlots;
  const int member = slot % TileSlots;
  if (a.size == 0) {
    Pointer<float> out = as<float>(a.out) + (((tile * units + first / Unit) * TileSlots + member) * Unit + first % Unit);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (first < units * Unit) out[i] = v[i];
    }
    return;
  }
  const float scale = byteScale(largest, a.size / 8), inverse = 1 / scale;
  if (first >= a.columns) return;
  Pointer<Byte> block = a.out + (tile * (a.columns / a.size) + first / a.size) * TileSlots * (a.size + 4);
  Vector<signed char, 8> codes;
#pragma unroll
  for (int i = 0; i < 8; i++) codes.v[i] = nearest(v[i] * inverse);
  as<Vector<signed char, 8>>(block + ((first % a.size / Unit * TileSlots + member) * Unit + first % Unit))[0] = codes;
  if (first % a.size == 0) as<float>(block + TileSlots * a.size)[member] = scale;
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
