// Paged attention. For each head and each 32 positions a page has tiles of floats.h: the keys', with a row
// for each position, and then the values', with a column for each. A latent cache has only the keys', which
// begin with the values. Each segment of positions has a softmax of its own, and segments are merged in order,
// whoever computed them.
#include "batch.h"
#include "floats.h"

constexpr int PagePositions = 64, SegmentPositions = 256, AttentionThreads = 256;

enum CacheType { CacheF32, CacheF16, CacheQ8 };

struct Cache {
  Pointer<Pointer<Byte>> pages;  // of all sequences
  int at, type;                  // the first is the byte at which the block's share of a page begins
  int heads, group;  // query heads to each
  int keyWidth, valueWidth;
  int latent, unused;
};

// Returns the number of tiles that a head has for each 32 positions.
DEVICE int runUnitsOf(const Cache& c) { return unitsOf(c.keyWidth) + (c.latent ? 0 : unitsOf(c.valueWidth)); }

// Returns the first tile for a position.
DEVICE Pointer<Byte> tilesOf(const Cache& c, int pagesAt, int head, int position, int tileBytes) {
  Offset run = (Offset)head * (PagePositions / PanelRows) + position % PagePositions / PanelRows;
  return c.pages[pagesAt + position / PagePositions] + (c.at + run * runUnitsOf(c) * tileBytes);
}

DEVICE int tileBytesOf(int type) { return type == CacheF32 ? Singles::Bytes : type == CacheF16 ? Halves<false>::Bytes : ScaledBytes<true>::Bytes; }

// Sets a position's values in a tile, one from each lane.
DEVICE void store(int type, Pointer<Byte> tile, int position, int at, float v) {
  if (type == CacheF32) as<float>(tile)[at] = v;
  if (type == CacheF16) as<unsigned short>(tile)[at] = toHalf(v);
  if (type == CacheQ8) {
    float scale = byteScale(magnitude(v), Lanes);
    as<signed char>(tile + 2 * Unit)[at] = nearest(v / scale);
    if (lane() == 0) as<unsigned short>(tile)[position] = toHalf(scale);
  }
}

struct Rope {
  Pointer<float> frequencies;
  Pointer<float> axes;  // under M-RoPE, which of a token's three places turns each pair
  float magnitude;
  int pairs;
};

struct Place {
  Cache cache;
  Pointer<Token> tokens;
  Pointer<float> queries, keys, values;  // a latent cache takes no values
  Norm queryNorm, keyNorm;
  Rope usual, stretched;  // the second is for long sequences
  int ropeAt, adjacent;
  float growth;  // of the queries' temperature, for each `period` of positions; 0 for none
  int period;
  int turnsKeys, unused;
};

// Gives a head of token blockIdx.x its norm and its position. Queries come first in blockIdx.y, and
// stay where they are. Keys go to the cache with their values.
EARLY_KERNEL(place, 32, Place) {
  startLater();
  const Cache& c = a.cache;
  const Token token = a.tokens[blockIdx.x];
  const int queries = c.heads * c.group, head = (int)blockIdx.y - queries;
  const Norm norm = head < 0 ? a.queryNorm : a.keyNorm;
  const Rope rope = token.isLong ? a.stretched : a.usual;
  const int pairs = head < 0 || a.turnsKeys ? rope.pairs : 0;
  // Each has room for a head. All that does not wait for the products is fetched first.
  Pointer<float> x = sharedFloats() + ReductionFloats, values = x + c.keyWidth, turns = values + c.keyWidth;
  Pointer<float> weights = turns + c.keyWidth, biases = weights + c.keyWidth;
  float size = rope.magnitude;
  if (head < 0 && a.growth != 0) size *= 1 + a.growth * log1pf(token.position / a.period);
  for (int pair = lane(); pair < pairs; pair += Lanes) {
    float sin, cos;
    const int position = rope.axes ? a.tokens[blockIdx.x].place[(int)rope.axes[pair]] : token.position;
    sincosf(position * rope.frequencies[pair], &sin, &cos);
    turns[2 * pair] = sin * size, turns[2 * pair + 1] = cos * size;
  }
  for (int i = lane(); i < c.keyWidth; i += Lanes) {
    const Affine own = affineOf(norm, i);
    weights[i] = own.weight, biases[i] = own.bias;
  }
  const int tileBytes = tileBytesOf(c.type), position = token.position % PanelRows;
  Pointer<Byte> tile = {};
  if (head >= 0) tile = tilesOf(c, token.pagesAt, head, token.position, tileBytes);
  awaitEarlier();

  const Offset at = (head < 0 ? (Offset)blockIdx.x * queries + blockIdx.y : (Offset)blockIdx.x * c.heads + head) * c.keyWidth;
  Pointer<float> given = (head < 0 ? a.queries : a.keys) + at;
  const int valueWidth = head < 0 || c.latent ? 0 : c.valueWidth;
  constexpr int Batch = 4;
  for (int first = lane(); first < c.keyWidth; first += Batch * Lanes) {
    float key[Batch] = {}, value[Batch] = {};
#pragma unroll
    for (int j = 0, i = first; j < Batch; j++, i += Lanes) {
      if (i < c.keyWidth) key[j] = given[i];
      if (i < valueWidth) value[j] = a.values[at + i];
    }
#pragma unroll
    for (int j = 0, i = first; j < Batch; j++, i += Lanes) {
      if (i < c.keyWidth) x[i] = key[j], values[i] = value[j];
    }
  }
  const Moments moments = momentsOf(norm, x);
  for (int i = lane(); i < c.keyWidth; i += Lanes) x[i] = normed(norm, moments, x[i], i, {weights[i], biases[i]});
  syncBlock();
  for (int pair = lane(); pair < pairs; pair += Lanes) {
    const float sin = turns[2 * pair], cos = turns[2 * pair + 1];
    int i = a.ropeAt + (a.adjacent ? 2 * pair : pair), j = i + (a.adjacent ? 1 : rope.pairs);
    float first = x[i], second = x[j];
    x[i] = first * cos - second * sin, x[j] = second * cos + first * sin;
  }
  syncBlock();
  if (head < 0) {
    for (int i = lane(); i < c.keyWidth; i += Lanes) given[i] = x[i];
    return;
  }
  for (int i = lane(); i < unitsOf(c.keyWidth) * Unit; i += Lanes, tile = tile + tileBytes) {
    store(c.type, tile, position, lane() * PanelRows + position, i < c.keyWidth ? x[i] : 0);
  }
  for (int i = lane(); i < unitsOf(valueWidth) * Unit; i += Lanes, tile = tile + tileBytes) {
    store(c.type, tile, position, position * PanelRows + lane(), i < valueWidth ? values[i] : 0);
  }
}

// Up to TileSlots queries that go through one head's keys together. A span's queries for a
// head are numbered as [token][member of the group].
struct Team {
  int token, position, tokens, pagesAt;  // of the span
  int first, count;                      // of the queries
};

struct Attend {
  Cache cache;
  Pointer<Team> teams;
  Pointer<float> queries, out;
  // With partials, each blockIdx.z takes one of `segments`, and `merge` must follow. They are
  // [team][head][segment][slot][valueWidth + 2]: the weighted values, and then a Softmax.
  Pointer<float> partials;
  Pointer<float> sinks;  // a further score for each query head, which has no value; or none
  Pointer<Token> images;  // the batch's tokens, if those of an image may see each other; or none
  int segments, window, whole;
  float scale;
};

struct Sight {
  int first, end;
};

DEVICE Sight sightOf(const Attend& a, const Team& team, int slot) {
  const int token = (team.first + slot) / a.cache.group, next = team.position + token + 1;
  int end = a.whole ? team.position + team.tokens : next;
  if (a.images) end = most(end, a.images[team.token + token].sightEnd);
  if (a.window == 0) return {0, end};
  return {most(0, next - a.window), a.whole ? least(end, next - 1 + a.window) : end};
}

// Returns the number of a query, among those of all tokens and heads.
DEVICE Offset queryOf(const Attend& a, const Team& team, int slot) {
  const Cache& c = a.cache;
  return ((Offset)(team.token + (team.first + slot) / c.group) * c.heads + blockIdx.y) * c.group + (team.first + slot) % c.group;
}

DEVICE Pointer<float> partialOf(const Attend& a, int segment, int slot) {
  return a.partials + ((((Offset)blockIdx.x * a.cache.heads + blockIdx.y) * a.segments + segment) * TileSlots + slot) * (a.cache.valueWidth + 2);
}

// The score whose weight is 1, and the sum of the weights, which is 0 before any is seen.
struct Softmax {
  float largest, weight;
};

// Returns what the values' weighted sum is divided by.
DEVICE float wholeWeight(const Attend& a, Softmax s, Offset query) {
  return a.sinks ? s.weight + expf(a.sinks[query % (a.cache.heads * a.cache.group)] - s.largest * a.scale) : s.weight;
}

struct Blend {
  float earlier, next;
};

// Takes in the next segment, and returns the factors for the values.
DEVICE Blend absorb(Softmax& total, Softmax next, float scale) {
  Blend b = {1, 1};
  if (next.weight == 0) return b;
  if (total.weight == 0) total.largest = next.largest;
  float factor = expf(-fabsf(next.largest - total.largest) * scale);
  if (next.largest > total.largest) b.earlier = factor, total.largest = next.largest;
  else b.next = factor;
  total.weight = total.weight * b.earlier + next.weight * b.next;
  return b;
}

// Turns a query's scores for a segment into weights, with exactly 0 for those out of sight.
DEVICE Softmax weigh(Pointer<float> scores, int first, int end, float scale) {
  Softmax s = {never(), 0};
  for (int i = lane(); i < SegmentPositions; i += Lanes) {
    if (i >= first && i < end) s.largest = fmaxf(s.largest, scores[i]);
  }
  s.largest = warpMaximum(s.largest);
  for (int i = lane(); i < SegmentPositions; i += Lanes) {
    scores[i] = i >= first && i < end ? expf((scores[i] - s.largest) * scale) : 0;
    s.weight += scores[i];
  }
  s.weight = warpSum(s.weight);
  return s;
}

// Asks for a segment's tiles, where no other team has asked for them.
DEVICE void prefetchSegment(const Cache& c, const Team& team, int start, int end, int tileBytes) {
  const int position = start + threadIdx.x * PanelRows;
  if (team.first > 0 || position >= least(end, start + SegmentPositions)) return;
  prefetch(tilesOf(c, team.pagesAt, blockIdx.y, position, tileBytes), runUnitsOf(c) * tileBytes);
}

// So many tiles are read Together.
template <class Keys, class Values, int Together = 2> DEVICE void attend(const Attend& a) {
  startLater();
  const Cache& c = a.cache;
  const int warps = blockDim.x / Lanes;
  const Team team = a.teams[blockIdx.x];
  const int keyUnits = unitsOf(c.keyWidth), valueUnits = unitsOf(c.valueWidth), g = lane() / 4, t = lane() % 4;
  const int end = sightOf(a, team, team.count - 1).end;
  int firstSegment = sightOf(a, team, 0).first / SegmentPositions, endSegment = (end + SegmentPositions - 1) / SegmentPositions;
  if (a.partials) firstSegment = most(firstSegment, blockIdx.z), endSegment = least(endSegment, blockIdx.z + 1);
  if (firstSegment >= endSegment) return;
  prefetchSegment(c, team, firstSegment * SegmentPositions, end, Keys::Bytes);
  awaitEarlier();

  // Each is [slot][stride]. The 4 spreads the slots over the banks.
  const int queryStride = keyUnits * Unit + 4, scoreStride = SegmentPositions + 4, totalStride = valueUnits * Unit;
  Pointer<float> queries = sharedFloats(), scores = queries + TileSlots * queryStride, totals = scores + TileSlots * scoreStride;
  Pointer<Softmax> softmaxes = as<Softmax>(totals + TileSlots * totalStride);
  Pointer<Blend> blends = as<Blend>(softmaxes + TileSlots);
  for (int slot = warp(); slot < TileSlots; slot += warps) {
    const int width = slot < team.count ? c.keyWidth : 0;
    Pointer<float> query = a.queries + queryOf(a, team, slot) * c.keyWidth;
    constexpr int Batch = 4;
    for (int first = lane(); first < keyUnits * Unit; first += Batch * Lanes) {
      float v[Batch];
#pragma unroll
      for (int j = 0, i = first; j < Batch; j++, i += Lanes) v[j] = i < width ? query[i] : 0;
#pragma unroll
      for (int j = 0, i = first; j < Batch; j++, i += Lanes) {
        if (i < keyUnits * Unit) queries[slot * queryStride + i] = v[j];
      }
    }
    for (int i = lane(); i < totalStride; i += Lanes) totals[slot * totalStride + i] = 0;
    if (lane() == 0) softmaxes[slot] = {0, 0};
  }

  for (int start = firstSegment * SegmentPositions; start < endSegment * SegmentPositions; start += SegmentPositions) {
    const int runs = unitsOf(least(end - start, SegmentPositions));
    if (!a.partials) prefetchSegment(c, team, start + SegmentPositions, end, Keys::Bytes);
    syncBlock();
    for (int run = warp(); run < runs; run += warps) {
      Pointer<Byte> tiles = tilesOf(c, team.pagesAt, blockIdx.y, start + run * PanelRows, Keys::Bytes);
      float sums[1][8] = {};
#pragma unroll(Together)
      for (int unit = 0; unit < keyUnits; unit++) addUnit<Keys>(sums, tiles + unit * Keys::Bytes, queries + unit * Unit, queryStride, 0);
      for (int i = 0; i < 2; i++) as<Four>(scores + ((2 * t + i) * scoreStride + run * PanelRows))[g] = slotOf(sums[0], i);
    }
    syncBlock();
    for (int slot = warp(); slot < TileSlots; slot += warps) {
      Sight sight = slot < team.count ? sightOf(a, team, slot) : Sight{0, 0};
      Softmax next = weigh(scores + slot * scoreStride, sight.first - start, sight.end - start, a.scale);
      if (lane() == 0) blends[slot] = absorb(softmaxes[slot], next, a.scale);
    }
    syncBlock();
    for (int unit = warp(); unit < valueUnits; unit += warps) {
      float sums[1][8] = {};
#pragma unroll(Together)
      for (int run = 0; run < runs; run++) {
        Pointer<Byte> tiles = tilesOf(c, team.pagesAt, blockIdx.y, start + run * PanelRows, Keys::Bytes);
        if (c.latent) addUnit<Keys, true>(sums, tiles + unit * Keys::Bytes, scores + run * PanelRows, scoreStride, 0);
        else addUnit<Values>(sums, tiles + (keyUnits + unit) * Keys::Bytes, scores + run * PanelRows, scoreStride, 0);
      }
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const int slot = 2 * t + i % 2, at = slot * totalStride + unit * Unit + 4 * g + i / 2;
        totals[at] = totals[at] * blends[slot].earlier + sums[0][i] * blends[slot].next;
      }
    }
  }
  syncBlock();
  for (int slot = warp(); slot < team.count; slot += warps) {
    const Softmax s = softmaxes[slot];
    Pointer<float> out = a.partials ? partialOf(a, blockIdx.z, slot) : a.out + queryOf(a, team, slot) * c.valueWidth;
    const float weight = a.partials ? 1 : wholeWeight(a, s, queryOf(a, team, slot));
    for (int i = lane(); i < c.valueWidth; i += Lanes) out[i] = totals[slot * totalStride + i] / weight;
    if (a.partials && lane() == 0) out[c.valueWidth] = s.largest, out[c.valueWidth + 1] = s.weight;
  }
}

EARLY_KERNEL(attend_f32, AttentionThreads, Attend) { attend<Singles, Singles>(a); }
EARLY_KERNEL(attend_f16, AttentionThreads, Attend) { attend<Halves<false>, Halves<false>>(a); }
// It waits less, and takes so many registers that it pays only while each block has a processor to itself.
EARLY_KERNEL(attend_few_f16, AttentionThreads, Attend) { attend<Halves<false>, Halves<false>, 4>(a); }
EARLY_KERNEL(attend_q8_0, AttentionThreads, Attend) { attend<ScaledBytes<true>, ScaledBytes<false>>(a); }

// Merges the partials of slot blockIdx.z.
KERNEL(merge, AttentionThreads, Attend) {
  const Team team = a.teams[blockIdx.x];
  const int slot = blockIdx.z, width = a.cache.valueWidth;
  if (slot >= team.count) return;
  const Sight sight = sightOf(a, team, slot);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    Softmax total = {0, 0};
    float sum = 0;
    constexpr int Batch = 12;
    const int end = (sight.end + SegmentPositions - 1) / SegmentPositions;
    for (int first = sight.first / SegmentPositions; first < end; first += Batch) {
      Softmax softmaxes[Batch];
      float values[Batch];
#pragma unroll
      for (int j = 0; j < Batch; j++) {
        Pointer<float> partial = partialOf(a, least(first + j, end - 1), slot);
        softmaxes[j] = {partial[width], partial[width + 1]}, values[j] = partial[i];
      }
#pragma unroll
      for (int j = 0; j < Batch; j++) {
        if (first + j >= end) break;
        Blend b = absorb(total, softmaxes[j], a.scale);
        sum = sum * b.earlier + values[j] * b.next;
      }
    }
    a.out[queryOf(a, team, slot) * width + i] = sum / wholeWeight(a, total, queryOf(a, team, slot));
  }
}
