// Routing: each token's experts, and then the slots that put each expert's tokens together.
#include "common.h"

struct Choose {
  Pointer<float> logits, bias, scales, weights;
  Pointer<int> chosen;
  int count, used, groups, groupsUsed;
  int sigmoid, normalized;
  float scale;
  int unused;
};

// Returns the first place of the largest merit, which it strikes out. The block is one warp.
DEVICE int takeBest(Pointer<float> merits, int count) {
  syncBlock();
  int best = 0;
  for (int i = lane(); i < count; i += Lanes) {
    if (merits[i] > merits[best]) best = i;
  }
  for (int lanes = Lanes / 2; lanes > 0; lanes /= 2) {
    int other = shuffleXor(best, lanes);
    if (merits[other] > merits[best] || (merits[other] == merits[best] && other < best)) best = other;
  }
  syncBlock();
  if (lane() == 0) merits[best] = never();
  syncBlock();
  return best;
}

// Strikes out the experts of all but the best groups. A group counts by its best expert, and
// under a sigmoid by its best two.
DEVICE void keepGroups(const Choose& a, Pointer<float> merits, Pointer<float> groups) {
  const int size = a.count / a.groups;
  syncBlock();
  for (int group = lane(); group < a.groups; group += Lanes) {
    float first = never(), second = never();
    for (int i = group * size; i < (group + 1) * size; i++) {
      second = fmaxf(second, fminf(first, merits[i]));
      first = fmaxf(first, merits[i]);
    }
    groups[group] = a.sigmoid ? first + second : first;
  }
  for (int i = 0; i < a.groupsUsed; i++) takeBest(groups, a.groups);
  for (int i = lane(); i < a.count; i += Lanes) {
    if (groups[i / size] != never()) merits[i] = never();
  }
}

KERNEL(choose, 32, Choose) {
  Pointer<float> logits = a.logits + (Offset)blockIdx.x * a.count, weights = a.weights + (Offset)blockIdx.x * a.used;
  Pointer<float> scores = sharedFloats(), merits = scores + a.count;
  float largest = never(), total = 0;
  for (int i = lane(); i < a.count; i += Lanes) largest = fmaxf(largest, logits[i]);
  largest = warpMaximum(largest);
  for (int i = lane(); i < a.count; i += Lanes) total += expf(logits[i] - largest);
  total = warpSum(total);
  for (int i = lane(); i < a.count; i += Lanes) {
    scores[i] = a.sigmoid ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - largest) / total;
    merits[i] = a.bias ? scores[i] + a.bias[i] : scores[i];
  }
  if (a.groups > 1) keepGroups(a, merits, merits + a.count);
  total = 0;
  for (int i = 0; i < a.used; i++) {
    int expert = takeBest(merits, a.count);
    total += scores[expert];
    if (lane() == 0) a.chosen[(Offset)blockIdx.x * a.used + i] = expert, weights[i] = scores[expert];
  }
  for (int i = 0; i < a.used && lane() == 0; i++) {
    weights[i] = (a.normalized ? weights[i] / (total + 1e-20f) : weights[i]) * a.scale;
    if (a.scales) weights[i] *= a.scales[a.chosen[(Offset)blockIdx.x * a.used + i]];
  }
}

// A pair is a token and one of its experts. An expert's slots are padded to whole bundles.
struct Sort {
  Pointer<int> chosen, slots;  // for each pair
  Pointer<int> picks;          // each slot's token, or -1
  Pointer<int> choices;        // each bundle's expert, or -1
  int pairs, used, count, bundleSlots, bundles, unused;
};

KERNEL(sort_pairs, 256, Sort) {
  Pointer<int> starts = as<int>(sharedFloats());  // each expert's first bundle
  for (int i = threadIdx.x; i < a.bundles * a.bundleSlots; i += blockDim.x) a.picks[i] = -1;
  for (int i = threadIdx.x; i < a.bundles; i += blockDim.x) a.choices[i] = -1;
  for (int expert = threadIdx.x; expert < a.count; expert += blockDim.x) {
    int tokens = 0;
    for (int pair = 0; pair < a.pairs; pair++) tokens += a.chosen[pair] == expert;
    starts[expert] = (tokens + a.bundleSlots - 1) / a.bundleSlots;
  }
  syncBlock();
  for (int expert = 0, bundle = 0; expert < a.count && threadIdx.x == 0; expert++) {
    int own = starts[expert];
    starts[expert] = bundle;
    bundle += own;
  }
  syncBlock();
  for (int expert = threadIdx.x; expert < a.count; expert += blockDim.x) {
    for (int pair = 0, slot = starts[expert] * a.bundleSlots; pair < a.pairs; pair++) {
      if (a.chosen[pair] != expert) continue;
      a.choices[slot / a.bundleSlots] = expert;
      a.picks[slot] = pair / a.used;
      a.slots[pair] = slot++;
    }
  }
}
