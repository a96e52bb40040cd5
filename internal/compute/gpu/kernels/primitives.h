// All that the kernels use of the hardware. The rig has a twin of this file for the host.
#pragma once

#define DEVICE __device__ __forceinline__

template <class T> using Pointer = T*;

// From compute capability 9.0 on, a kernel starts while those before it still run: programmatic dependent launch.
// For older cards the loader drops these three instructions.
DEVICE void startLater() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void awaitEarlier() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Asks for a multiple of 16 bytes to be brought into the L2 cache.
DEVICE void prefetch(Pointer<unsigned char> start, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(start)), "r"(bytes));
}

// A kernel takes one struct, whose twin in Go has the same fields.
// Until an early one has called awaitEarlier, it may write no global memory, and read only what no kernel writes.
#define EARLY_KERNEL(name, threads, Arguments) extern "C" __global__ void __launch_bounds__(threads, 1) name(const Arguments a)

template <class T, class From> DEVICE Pointer<T> as(Pointer<From> p) { return reinterpret_cast<T*>(p); }

// The block's shared memory, whose size the launch gives.
extern __shared__ float4 sharedStart[];
DEVICE Pointer<float> sharedFloats() { return as<float>(sharedStart); }

DEVICE void syncBlock() { __syncthreads(); }

// Begins to copy 16 bytes to shared memory. They are there after the same thread's awaitCopies.
DEVICE void copyAsync(Pointer<unsigned char> to, Pointer<unsigned char> from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)) : "memory");
}
DEVICE void awaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
// Copies can also be awaited by groups: all but the latest few, of which there are at most 3.
DEVICE void endCopyGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }
DEVICE void awaitCopyGroups(int but) {
  if (but == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  else if (but == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  else if (but == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  else asm volatile("cp.async.wait_group 3;" ::: "memory");
}

DEVICE void syncWarp() { __syncwarp(); }

// All 32 lanes must take part in this and in the products.
DEVICE unsigned shuffleXor(unsigned v, int lanes) { return __shfl_xor_sync(~0u, v, lanes); }

DEVICE unsigned permuteBytes(unsigned low, unsigned high, unsigned selector) { return __byte_perm(low, high, selector); }
DEVICE unsigned bitsOf(float v) { return __float_as_uint(v); }
DEVICE float floatOf(unsigned bits) { return __uint_as_float(bits); }
DEVICE int nearest(float v) { return __float2int_rn(v); }

DEVICE float fromHalf(unsigned short h) {
  float v;
  asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(h));
  return v;
}

DEVICE unsigned short toHalf(float v) {
  unsigned short h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(v));
  return h;
}

// Rounds to 10 bits of mantissa.
DEVICE unsigned toTF32(float v) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(v));
  return bits;
}

// Rounds two values to bfloat16, and puts them in one word.
DEVICE unsigned toBF16Pair(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// Each adds a × b to c, which is 16 × 8. With g = lane / 4 and t = lane % 4, a lane has rows g
// and g + 8 of a and c, column g of b, and columns 2t and 2t + 1 of c. Along the sum it has word
// t, and in a2, a3 and b1 word t + 4. A word is four signed bytes, two bfloat16 or one TF32.
DEVICE void addBytes32(int* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

DEVICE void addBytes16(int* c, unsigned a0, unsigned a1, unsigned b0) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
               : "r"(a0), "r"(a1), "r"(b0));
}

DEVICE void addTF32(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

DEVICE void addBF16(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
