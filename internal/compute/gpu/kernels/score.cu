// Compares two predictions of a token, a block for each row of logits, so that only the result is copied back.
#include "common.h"

constexpr int ScoreThreads = 256;

struct Score {
  double loss, baseLoss, divergence;
  int top, baseTop;
};

struct Compare {
  Pointer<float> logits, base;  // the second may be the first
  Pointer<int> targets;
  Pointer<Score> scores;
  int vocabulary, unused;
};

// Returns the first place of the largest logit.
DEVICE int topOf(Pointer<float> logits, int count) {
  Pointer<int> tops = as<int>(sharedFloats());
  int top = 0;
  for (int i = threadIdx.x; i < count; i += ScoreThreads) {
    if (logits[i] > logits[top]) top = i;
  }
  syncBlock();
  tops[threadIdx.x] = top;
  for (unsigned half = ScoreThreads / 2; half > 0; half /= 2) {
    syncBlock();
    if (threadIdx.x >= half) continue;
    int other = tops[threadIdx.x + half];
    if (logits[other] > logits[top] || (logits[other] == logits[top] && other < top)) tops[threadIdx.x] = top = other;
  }
  syncBlock();
  return tops[0];
}

DEVICE double sumOf(double v) {
  Pointer<double> sums = as<double>(sharedFloats());
  syncBlock();
  sums[threadIdx.x] = v;
  for (unsigned half = ScoreThreads / 2; half > 0; half /= 2) {
    syncBlock();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  syncBlock();
  return sums[0];
}

KERNEL(compare, ScoreThreads, Compare) {
  Pointer<float> logits = a.logits + (Offset)blockIdx.x * a.vocabulary, base = a.base + (Offset)blockIdx.x * a.vocabulary;
  const int top = topOf(logits, a.vocabulary), baseTop = topOf(base, a.vocabulary), target = a.targets[blockIdx.x];
  const float largest = logits[top], baseLargest = base[baseTop];
  double total = 0, baseTotal = 0, weighted = 0;
  for (int i = threadIdx.x; i < a.vocabulary; i += ScoreThreads) {
    float own = logits[i] - largest, wanted = base[i] - baseLargest, weight = expf(wanted);
    total += expf(own), baseTotal += weight, weighted += weight * (wanted - own);
  }
  total = sumOf(total), baseTotal = sumOf(baseTotal), weighted = sumOf(weighted);
  if (threadIdx.x > 0) return;
  const double logTotal = log(total), baseLogTotal = log(baseTotal);
  a.scores[blockIdx.x] = {logTotal - (logits[target] - largest), baseLogTotal - (base[target] - baseLargest),
                          weighted / baseTotal + (logTotal - baseLogTotal), top, baseTop};
}
