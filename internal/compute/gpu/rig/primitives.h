// The host's twin of kernels/primitives.h, written from the PTX manual's account of each instruction.
#pragma once
#include <math.h>

#include <cstring>

#include "rig.h"

#define DEVICE inline
#define EARLY_KERNEL(name, threads, Arguments)                                                                    \
  static void name(const Arguments& a);                                                                           \
  static const bool name##Listed = rig::kernels.insert({#name, {sizeof(Arguments), threads, [](const void* bytes) { \
    name(*static_cast<const Arguments*>(bytes));                                                                  \
  }}}).second;                                                                                                    \
  static void name(const Arguments& a)

template <class T> struct Pointer {
  uint64_t address;

  explicit operator bool() const { return address != 0; }
  Pointer operator+(long long count) const { return {address + count * sizeof(T)}; }

  T& operator[](long long index) const {
    const uint64_t at = address + index * sizeof(T);
    unsigned char* found = rig::find(at, sizeof(T), rig::runningDevice);
    if (!found) rig::fault("an access outside the device's allocations", at);
    if (at % alignof(T) != 0) rig::fault("a misaligned access", at);
    return *reinterpret_cast<T*>(found);
  }
};

template <class T, class From> Pointer<T> as(Pointer<From> p) { return {p.address}; }

inline Pointer<float> sharedFloats() { return {rig::Shared << rig::OffsetBits}; }
inline void syncBlock() { rig::barrier(); }

inline void startLater() {}
inline void awaitEarlier() { rig::awaited = true; }

inline void prefetch(Pointer<unsigned char> start, unsigned bytes) {
  if (start.address % 16 || bytes % 16) rig::fault("a misaligned prefetch", start.address);
  start[0], start[bytes - 1];
}

// The copy is put off until its thread waits for it.
inline void copyAsync(Pointer<unsigned char> to, Pointer<unsigned char> from) {
  struct alignas(16) Piece { unsigned char bytes[16]; };
  rig::copies[threadIdx.x].push_back({&as<Piece>(to)[0], &as<Piece>(from)[0]});
  std::memset(&to[0], 0xff, sizeof(Piece));
}

inline void endCopyGroup() { rig::copies[threadIdx.x].push_back({}); }

inline void awaitCopyGroups(int but) {
  auto& copies = rig::copies[threadIdx.x];
  int groups = 0;
  for (auto [to, from] : copies) groups += !to;
  auto next = copies.begin();
  for (; groups > but; next++) {
    if (next->first) std::memcpy(next->first, next->second, 16);
    else groups--;
  }
  copies.erase(copies.begin(), next);
}

inline void awaitCopies() { endCopyGroup(), awaitCopyGroups(0); }
inline void syncWarp() { rig::together([](rig::Operands*) {}, {}); }

template <class To, class From> To sameBits(From v) {
  To to;
  std::memcpy(&to, &v, sizeof to);
  return to;
}

inline unsigned bitsOf(float v) { return sameBits<unsigned>(v); }
inline float floatOf(unsigned bits) { return sameBits<float>(bits); }
inline int nearest(float v) { return v == v ? (int)lrintf(fminf(fmaxf(v, -0x1p31f), 0x1p31f - 128)) : 0; }

inline float fromHalf(unsigned short h) {
  const unsigned rest = (h & 0x7fff) << 13;
  const float size = (h & 0x7c00) == 0x7c00 ? floatOf(rest | 0x7f800000) : floatOf(rest) * 0x1p112f;
  return h >> 15 ? -size : size;
}

inline unsigned short toHalf(float v) {
  const unsigned sign = bitsOf(v) >> 16 & 0x8000;
  if (!(fabsf(v) < 65520)) return v == v ? sign | 0x7c00 : 0x7fff;
  const int exponent = fabsf(v) < 0x1p-14f ? -14 : ilogbf(v);
  return sign | (((exponent + 14) << 10) + lrintf(ldexpf(fabsf(v), 10 - exponent)));
}

// To nearest, with ties away from zero.
inline unsigned toTF32(float v) { return v == v ? (bitsOf(v) + 0x1000) & 0xffffe000 : 0x7fffe000; }

// To nearest, with ties to even.
inline unsigned toBF16Pair(float low, float high) {
  auto round = [](float v) { return v == v ? (bitsOf(v) + 0x7fff + (bitsOf(v) >> 16 & 1)) >> 16 : 0x7fff; };
  return round(high) << 16 | round(low);
}

inline unsigned permuteBytes(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = (uint64_t)high << 32 | low;
  unsigned out = 0;
  for (int i = 0; i < 4; i++) out |= (unsigned)(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return out;
}

namespace rig {

struct BF16 {
  unsigned short bits;
  operator float() const { return floatOf((unsigned)bits << 16); }
};

inline void butterfly(Operands* lanes) {
  for (unsigned lane = 0; lane < 32; lane++) lanes[lane].c[0] = lanes[(lane ^ lanes[lane].b[0]) % 32].a[0];
}

// mma.m16n8 with `Words` registers of b. A register has `Count` elements of type In.
template <class In, class Sum, int Count, int Words> void multiplyFragments(Operands* lanes) {
  constexpr int Depth = 4 * Count * Words;
  In a[16][Depth], b[8][Depth];
  const unsigned used = Count == 1 ? 0xffffe000 : ~0u;  // TF32 lacks the low bits
  for (int lane = 0; lane < 32; lane++) {
    const int group = lane >> 2, member = lane % 4;
    for (int i = 0; i < 2 * Words; i++) {
      const unsigned word = lanes[lane].a[i] & used;
      std::memcpy(&a[group + i % 2 * 8][(member + i / 2 * 4) * Count], &word, 4);
    }
    for (int i = 0; i < Words; i++) {
      const unsigned word = lanes[lane].b[i] & used;
      std::memcpy(&b[group][(member + i * 4) * Count], &word, 4);
    }
  }
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 4; i++) {
      const In *row = a[(lane >> 2) + i / 2 * 8], *column = b[lane % 4 * 2 + i % 2];
      Sum sum = sameBits<Sum>(lanes[lane].c[i]);
      for (int k = 0; k < Depth; k++) sum += row[k] * column[k];
      lanes[lane].c[i] = sameBits<unsigned>(sum);
    }
  }
}

inline void accumulate(WarpInstruction instruction, void* c, Operands own) {
  std::memcpy(own.c, c, sizeof own.c);
  std::memcpy(c, together(instruction, own).c, sizeof own.c);
}

}  // namespace rig

inline unsigned shuffleXor(unsigned v, int lanes) { return rig::together(rig::butterfly, {{v}, {(unsigned)lanes}}).c[0]; }

inline void addBytes32(int* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  rig::accumulate(rig::multiplyFragments<int8_t, int, 4, 2>, c, {{a0, a1, a2, a3}, {b0, b1}});
}

inline void addBytes16(int* c, unsigned a0, unsigned a1, unsigned b0) {
  rig::accumulate(rig::multiplyFragments<int8_t, int, 4, 1>, c, {{a0, a1}, {b0}});
}

inline void addTF32(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  rig::accumulate(rig::multiplyFragments<float, float, 1, 2>, c, {{a0, a1, a2, a3}, {b0, b1}});
}

inline void addBF16(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  rig::accumulate(rig::multiplyFragments<rig::BF16, float, 2, 2>, c, {{a0, a1, a2, a3}, {b0, b1}});
}
