// Runs a launch one block at a time, with a fiber for each thread. A warp goes as far as it can before the
// next begins, and the order turns round from block to block, so that a missing barrier shows.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>
#include <memory>

#include "rig.h"

namespace rig {
namespace {

constexpr unsigned Lanes = 32, StackBytes = 64 << 10;

// swapcontext makes a system call, so it only starts a fiber.
typedef void* Jump[5];

struct Fiber {
  Jump place;
  std::unique_ptr<char[]> stack;  // null until it is started
  bool finished;
  WarpInstruction waitsFor;  // or null at a barrier
};

Fiber fibers[MaxThreads];
Operands operands[MaxThreads];
Jump scheduler;
const Kernel* kernel;
const void* arguments;
std::string problem;
bool backwards;

// A function that switches fibers is "noipa", so that its callers keep nothing in registers across it.
#if defined(__x86_64__)
#define SAVE(place) __builtin_setjmp(place)
[[gnu::noipa, noreturn]] void jump(Jump place) { __builtin_longjmp(place, 1); }
#else
#error "the rig's fibers are for x86-64"
#endif

[[gnu::noipa]] void yield() {
  if (!SAVE(fibers[threadIdx.x].place)) jump(scheduler);
}

void body() {
  for (;;) {
    kernel->run(arguments);
    fibers[threadIdx.x].finished = true;
    yield();
  }
}

[[gnu::noipa]] void start(Fiber& f) {
  static ucontext_t context;
  // Stacks a power of two apart would all fall into the same cache sets.
  const size_t size = StackBytes + threadIdx.x % 64 * 576;
  f.stack.reset(new char[size]);
  getcontext(&context);
  context.uc_stack = {f.stack.get(), 0, size};
  makecontext(&context, body, 0);
  setcontext(&context);
}

[[gnu::noipa]] void resume(unsigned thread) {
  threadIdx = {thread, 0, 0};
  Fiber& f = fibers[thread];
  f.finished = false, f.waitsFor = nullptr;
  if (SAVE(scheduler)) return;
  if (f.stack) jump(f.place);
  start(f);
}

// Runs a warp until all its lanes have finished or reached a barrier.
void runWarp(unsigned first, bool fresh) {
  for (Fiber* lanes = fibers + first; problem.empty(); fresh = false) {
    for (unsigned i = 0; i < Lanes && problem.empty(); i++) {
      const unsigned lane = backwards ? Lanes - 1 - i : i;
      if (fresh || !lanes[lane].finished) resume(first + lane);
    }
    for (unsigned lane = 1; lane < Lanes && problem.empty(); lane++) {
      if (lanes[lane].waitsFor != lanes->waitsFor) problem = "only some lanes of a warp reach a shuffle or a product";
    }
    if (!lanes->waitsFor || !problem.empty()) return;
    lanes->waitsFor(operands + first);
  }
}

void runBlock() {
  backwards = !backwards;
  for (unsigned i = 0; i < blockDim.x; i++) copies[i].clear();
  std::memset(allocations[Shared].data, 0xff, allocations[Shared].size);  // NaN
  for (bool fresh = true; problem.empty(); fresh = false) {
    for (unsigned i = 0; i < blockDim.x; i += Lanes) runWarp(backwards ? blockDim.x - Lanes - i : i, fresh);
    unsigned finished = 0;
    for (unsigned i = 0; i < blockDim.x; i++) finished += fibers[i].finished;
    if (finished == blockDim.x) return;
    if (finished > 0 && problem.empty()) problem = "only some threads of a block reach a barrier";
  }
}

}  // namespace

const Operands& together(WarpInstruction instruction, const Operands& own) {
  const unsigned thread = threadIdx.x;
  operands[thread] = own, fibers[thread].waitsFor = instruction;
  yield();
  return operands[thread];
}

void barrier() { yield(); }

void fault(const char* what, uint64_t address) {
  char text[200];
  std::snprintf(text, sizeof text, "%s, at %#llx, by thread %u of block %u,%u,%u", what, (unsigned long long)address, threadIdx.x, blockIdx.x, blockIdx.y, blockIdx.z);
  problem = text;
  jump(scheduler);
}

std::string launch(const Kernel& k, const void* bytes, Dimensions grid, unsigned threads, unsigned sharedBytes) {
  alignas(16) static unsigned char shared[MaxSharedBytes];
  allocations[Shared] = {shared, sharedBytes, runningDevice};
  kernel = &k, arguments = bytes, gridDim = grid, blockDim = {threads, 1, 1};
  problem.clear();
  awaited = false;
  for (uint64_t i = 0; i < (uint64_t)grid.x * grid.y * grid.z && problem.empty(); i++) {
    blockIdx = {unsigned(i % grid.x), unsigned(i / grid.x % grid.y), unsigned(i / grid.x / grid.y)};
    runBlock();
  }
  if (!awaited && problem.empty()) problem = "no thread waits for the kernel before it";
  for (unsigned i = 0; i < MaxThreads && !problem.empty(); i++) fibers[i].stack.reset();  // they are part of the way through
  return problem;
}

}  // namespace rig
