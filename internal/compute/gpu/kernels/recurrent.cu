// The operations that carry a state from token to token. A state has the CPU's layout. A prompt is scanned
// token by token, so no bit depends on how a sequence is cut into steps.
#include "batch.h"

struct Convolve {
  Pointer<Token> tokens;
  Pointer<Span> spans;
  Pointer<float> x, out;      // without out, only the state is made
  Pointer<float> taps, bias;  // the first is [taps][width]
  Offset stateAt;
  int width, count;  // of the channels and of the taps
};

// Returns a channel of one of a span's tokens, or for a negative one of those before the span.
DEVICE float inputOf(const Convolve& a, const Span& span, int token, int channel) {
  if (token >= 0) return a.x[(Offset)(span.first + token) * a.width + channel];
  return span.position == 0 ? 0 : span.before[a.stateAt + (Offset)(a.count - 1 + token) * a.width + channel];
}

// Takes some channels of token blockIdx.x. The last token of a span also writes the state.
KERNEL(convolve, 256, Convolve) {
  const Span span = a.spans[a.tokens[blockIdx.x].span];
  const int channel = blockIdx.y * blockDim.x + threadIdx.x, token = blockIdx.x - span.first, before = a.count - 1;
  if (channel >= a.width) return;
  if (a.out) {
    float sum = a.bias ? a.bias[channel] : 0;
    for (int tap = 0; tap < a.count; tap++) {
      sum = fmaf(inputOf(a, span, token - before + tap, channel), a.taps[tap * a.width + channel], sum);
    }
    a.out[(Offset)blockIdx.x * a.width + channel] = sum;
  }
  if (token != span.tokens - 1 || !span.after) return;
  for (int row = 0; row < before; row++) {
    span.after[a.stateAt + (Offset)row * a.width + channel] = inputOf(a, span, span.tokens - before + row, channel);
  }
}

constexpr int ScanWarps = 4;
// These two are as in package recurrent.
constexpr float LengthEpsilon = 1e-6f, LeastDecay = 0x1p-60f;

// The fields are those of graph.Scan.
struct Scan {
  Pointer<Span> spans;
  Pointer<float> x, steps, rates, out;  // there are rates only under the delta rule
  Pointer<float> decay, stepBias, skip;
  Offset stateAt;
  int width, queries, keys, values;  // of a row of x, and where each kind begins in it
  int heads, keyHeads, tiled, keyWidth, valueWidth, unused;
};

// One token's scalars, as in simd.Scan.
struct Factors {
  float decay, rate, erase, gain;
};

DEVICE float inverseLength(Pointer<float> x, int width) {
  float squares = 0;
  for (int i = lane(); i < width; i += Lanes) squares = fmaf(x[i], x[i], squares);
  return 1 / sqrtf(warpSum(squares) + LengthEpsilon);
}

DEVICE Factors factorsOf(const Scan& a, Offset token, int head, Pointer<float> query, Pointer<float> key) {
  const float logit = a.steps[token * a.heads + head] + a.stepBias[head];
  const float step = (logit < 0 ? 0 : logit) + log1pf(expf(-fabsf(logit)));
  float decay = expf(a.decay[head] * step);
  if (decay < LeastDecay) decay = 0;
  if (!a.rates) return {decay, step, 0, 1};
  const float keyScale = inverseLength(key, a.keyWidth), rate = keyScale / (1 + expf(-a.rates[token * a.heads + head]));
  return {decay, rate, rate * decay * keyScale, inverseLength(query, a.keyWidth) / sqrtf(a.keyWidth)};
}

// Adds up what each warp has for a lane. Two calls in a row must have different sums.
DEVICE float acrossWarps(Pointer<float> sums, float own) {
  sums[threadIdx.x] = own;
  syncBlock();
  float total = 0;
  for (int i = 0; i < ScanWarps; i++) total += sums[i * Lanes + lane()];
  return total;
}

// Takes strip blockIdx.z of head blockIdx.y past the tokens of span blockIdx.x. The strip stays in shared memory.
// A lane has one of its columns, and the warps take the rows in turn.
KERNEL(scan, ScanWarps * Lanes, Scan) {
  const Span span = a.spans[blockIdx.x];
  const int head = blockIdx.y, column = blockIdx.z * Lanes + lane(), size = a.keyWidth * Lanes;
  const int shared = (a.tiled ? head % a.keyHeads : head / (a.heads / a.keyHeads)) * a.keyWidth;
  const Offset at = a.stateAt + ((Offset)head * unitsOf(a.valueWidth) + blockIdx.z) * size;
  const float skip = a.skip ? a.skip[head] : 0;
  Pointer<float> helds = sharedFloats(), outs = helds + ScanWarps * Lanes, state = outs + ScanWarps * Lanes;
  for (int i = threadIdx.x; i < size; i += blockDim.x) state[i] = span.position == 0 ? 0 : span.before[at + i];

  for (Offset token = span.first; token < span.first + span.tokens; token++) {
    Pointer<float> x = a.x + token * a.width, query = x + (a.queries + shared), key = x + (a.keys + shared);
    const Factors f = factorsOf(a, token, head, query, key);
    const float value = column < a.valueWidth ? x[a.values + head * a.valueWidth + column] : 0;
    float held = 0, sum = 0;
    for (int i = threadIdx.x; a.rates && i < size; i += blockDim.x) held = fmaf(key[i / Lanes], state[i], held);
    const float change = f.rate * value - f.erase * acrossWarps(helds, held);
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
      state[i] = fmaf(key[i / Lanes], change, f.decay * state[i]);
      sum = fmaf(query[i / Lanes], state[i], sum);
    }
    sum = acrossWarps(outs, sum);
    if (a.out && warp() == 0 && column < a.valueWidth) a.out[(token * a.heads + head) * a.valueWidth + column] = f.gain * sum + skip * value;
  }
  for (int i = threadIdx.x; span.after && i < size; i += blockDim.x) span.after[at + i] = state[i];
}

struct Record {
  Pointer<Token> tokens;
  Pointer<Span> spans;
  Pointer<float> x;
  int width, before;  // the second counts the floats of a token that come earlier in a record
};

// Keeps the row of token blockIdx.x, if its span has a record. The rows of one input lie together there.
KERNEL(record, 256, Record) {
  const Span span = a.spans[a.tokens[blockIdx.x].span];
  if (!span.record) return;
  Pointer<float> to = span.record + ((Offset)a.before * span.tokens + (Offset)(blockIdx.x - span.first) * a.width);
  for (int i = threadIdx.x; i < a.width; i += blockDim.x) to[i] = a.x[(Offset)blockIdx.x * a.width + i];
}
