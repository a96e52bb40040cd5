// The gradients of attention over one chunk. A block is a warp, for token blockIdx.x and query head blockIdx.y.
#include "common.h"

struct Gradients {
  Pointer<float> queries, keys, values;  // [token][head][keyWidth], of which a value is the start
  Pointer<float> out, atOut;             // [token][query head][valueWidth]
  // Results, [token][query head][keyWidth]: each query head has its own share of a key's and a value's.
  Pointer<float> atQueries, atKeys, atValues;
  Pointer<float> rows;  // [token][query head][2]: the logarithm of the softmax's sum, and atOut · out
  int tokens, heads, group, keyWidth, valueWidth, window, whole;
  float scale;
};

DEVICE float dot(Pointer<float> x, Pointer<float> y, int width) {
  float sum = 0;
  for (int i = lane(); i < width; i += Lanes) sum = fmaf(x[i], y[i], sum);
  return warpSum(sum);
}

DEVICE void addScaled(Pointer<float> sum, Pointer<float> x, float factor, int width) {
  for (int i = lane(); i < width; i += Lanes) sum[i] = fmaf(x[i], factor, sum[i]);
}

DEVICE void clear(Pointer<float> x, int width) {
  for (int i = lane(); i < width; i += Lanes) x[i] = 0;
}

DEVICE bool sees(const Gradients& a, int query, int key) {
  int end = a.whole ? a.tokens : query + 1;
  return key < end && (a.window == 0 || key >= end - a.window);
}

DEVICE Offset queryAt(const Gradients& a, int token) { return (Offset)token * a.heads * a.group + blockIdx.y; }
DEVICE Offset keyAt(const Gradients& a, int token) { return ((Offset)token * a.heads + blockIdx.y / a.group) * a.keyWidth; }

DEVICE float scoreOf(const Gradients& a, int query, int key) {
  return a.scale * dot(a.queries + queryAt(a, query) * a.keyWidth, a.keys + keyAt(a, key), a.keyWidth);
}

DEVICE float slopeOf(const Gradients& a, int query, int key) {
  return dot(a.atOut + queryAt(a, query) * a.valueWidth, a.values + keyAt(a, key), a.valueWidth);
}

KERNEL(query_gradients, 32, Gradients) {
  const int query = blockIdx.x;
  const Offset at = queryAt(a, query);
  float largest = never(), total = 0;
  for (int key = 0; key < a.tokens; key++) {
    if (!sees(a, query, key)) continue;
    float score = scoreOf(a, query, key), next = fmaxf(largest, score);
    total = total * expf(largest - next) + expf(score - next);
    largest = next;
  }
  const float logTotal = largest + logf(total), mean = dot(a.atOut + at * a.valueWidth, a.out + at * a.valueWidth, a.valueWidth);
  if (lane() == 0) a.rows[2 * at] = logTotal, a.rows[2 * at + 1] = mean;
  clear(a.atQueries + at * a.keyWidth, a.keyWidth);
  for (int key = 0; key < a.tokens; key++) {
    if (!sees(a, query, key)) continue;
    float weight = expf(scoreOf(a, query, key) - logTotal), slope = slopeOf(a, query, key);
    addScaled(a.atQueries + at * a.keyWidth, a.keys + keyAt(a, key), a.scale * weight * (slope - mean), a.keyWidth);
  }
}

KERNEL(key_gradients, 32, Gradients) {
  const int key = blockIdx.x;
  Pointer<float> atKey = a.atKeys + queryAt(a, key) * a.keyWidth, atValue = a.atValues + queryAt(a, key) * a.keyWidth;
  clear(atKey, a.keyWidth);
  clear(atValue, a.keyWidth);
  for (int query = 0; query < a.tokens; query++) {
    if (!sees(a, query, key)) continue;
    const Offset at = queryAt(a, query);
    float weight = expf(scoreOf(a, query, key) - a.rows[2 * at]), slope = slopeOf(a, query, key);
    addScaled(atKey, a.queries + at * a.keyWidth, a.scale * weight * (slope - a.rows[2 * at + 1]), a.keyWidth);
    addScaled(atValue, a.atOut + at * a.valueWidth, weight, a.valueWidth);
  }
}
