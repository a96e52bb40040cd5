// The rig runs the kernels' own sources on the host, behind a stand-in for NVIDIA's driver. It is for
// tests alone: it checks what a card would not, and its speed means nothing.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace rig {

// A device address is an allocation's number and an offset, so the host cannot follow one, and the
// bounds of each access are known exactly.
constexpr int OffsetBits = 40;
constexpr uint64_t Shared = 1;  // the allocation that is the running block's shared memory

struct Allocation {
  unsigned char* data;
  uint64_t size;  // 0 once freed
  int device;
};

inline std::vector<Allocation> allocations(Shared + 1);
inline int runningDevice;

constexpr unsigned MaxThreads = 1024, MaxSharedBytes = 99 << 10;

// Whether some thread of the running launch has waited for the kernel before it. The kernel after it relies on that.
inline bool awaited;
// Each thread's copies to shared memory that are under way, as destination and source. Two nulls end a group.
inline std::vector<std::pair<void*, const void*>> copies[MaxThreads];

struct Dimensions {
  unsigned x, y, z;
};

struct Kernel {
  size_t argumentBytes;
  unsigned maxThreads;
  void (*run)(const void* arguments);
};

inline std::map<std::string, Kernel> kernels;

// Returns "", or what the kernel did wrong.
std::string launch(const Kernel&, const void* arguments, Dimensions grid, unsigned threads, unsigned sharedBytes);

// Ends the running launch.
[[noreturn]] void fault(const char* what, uint64_t address);

// Returns null unless all the bytes lie in one allocation of the device.
inline unsigned char* find(uint64_t address, uint64_t size, int device) {
  uint64_t number = address >> OffsetBits, offset = address & ((1ull << OffsetBits) - 1);
  if (number >= allocations.size()) return nullptr;
  const Allocation& a = allocations[number];
  return a.device == device && offset + size <= a.size ? a.data + offset : nullptr;
}

// What the lanes of a warp hand to an instruction that they execute together, and get back.
struct Operands {
  unsigned a[4], b[2], c[4];
};

typedef void (*WarpInstruction)(Operands* lanes);

// Each waits for the other threads of the warp, or of the block.
const Operands& together(WarpInstruction, const Operands&);
void barrier();

}  // namespace rig

inline rig::Dimensions threadIdx, blockIdx, blockDim, gridDim;
