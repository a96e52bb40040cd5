// The stand-in for libcuda: the calls that package cuda makes, held to the limits of a real card. Work on a
// stream waits until the stream is synchronized, so a result that is read too soon is not there.
#include <cstdio>
#include <cstring>
#include <functional>
#include <mutex>

#include "rig.h"

#ifdef NVIDIA_HEADER
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute, CUstreamCaptureMode;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st* CUcontext;
typedef struct CUmod_st* CUmodule;
typedef struct CUfunc_st* CUfunction;
typedef struct CUstream_st* CUstream;
typedef struct CUgraph_st* CUgraph;
typedef struct CUgraphExec_st* CUgraphExec;
struct CUlaunchConfig {
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  CUstream hStream;
  void* attrs;
  unsigned numAttrs;
};
#endif

typedef std::vector<std::function<std::string()>> Work;

struct CUctx_st { size_t used; };
struct CUmod_st { std::string ptx; CUcontext context; };
struct CUfunc_st { std::string name; rig::Kernel kernel; CUcontext context; unsigned mostShared = 48 << 10; };
struct CUgraph_st { Work work; };
struct CUgraphExec_st { Work work; };
struct CUstream_st { CUcontext context; Work work; CUgraph capture; };

namespace {

const CUresult Success{}, Invalid = CUresult(1), OutOfMemory = CUresult(2), NoContext = CUresult(201), NotFound = CUresult(500),
               Faulted = CUresult(700), Capturing = CUresult(900);
constexpr int Devices = 2;

std::mutex mutex;
CUctx_st contexts[Devices];
thread_local CUcontext current;
size_t capacity = 1 << 30;
std::string skipped;
std::map<std::string, long> counts;

int device() { return current - contexts; }

CUresult refuse(CUresult result, const std::string& why) {
  std::fprintf(stderr, "stand-in libcuda: %s\n", why.c_str());
  return result;
}

// Runs the body of a call that needs a context. A stream, if there is one, must be of that context.
template <class Body> CUresult call(CUstream stream, Body body) {
  std::lock_guard<std::mutex> lock(mutex);
  if (!current || (stream && stream->context != current)) return refuse(NoContext, "the thread has no context, or not the stream's");
  return body();
}

CUresult add(CUstream stream, Work::value_type task) {
  (stream->capture ? stream->capture->work : stream->work).push_back(std::move(task));
  return Success;
}

// Addresses are looked up when the work is done, as the memory may be freed before.
CUresult transfer(CUstream stream, CUdeviceptr address, size_t size, std::function<void(unsigned char*)> use) {
  return call(stream, [&] {
    if (stream->capture) return refuse(Capturing, "a copy during a capture");
    return add(stream, [=] {
      unsigned char* found = rig::find(address, size, device());
      if (found) use(found);
      return std::string(found ? "" : "a copy outside the device's allocations");
    });
  });
}

// Returns what an allocation takes of a card's memory.
size_t rounded(size_t size) {
  const size_t granule = size > 1 << 20 ? 2 << 20 : 512;
  return (size + granule - 1) / granule * granule;
}

// Returns the size of an entry's parameter in PTX, or 0.
size_t parameterBytes(const std::string& ptx, const std::string& name) {
  const std::string start = name + "_param_0[";
  const size_t at = ptx.find(" " + start);
  return at == std::string::npos ? 0 : std::stoul(ptx.substr(at + 1 + start.size(), 8));
}

}  // namespace

extern "C" {

// For tests: each device's memory, a kernel that is to do nothing, and how often something has run.
void rigSetMemory(size_t bytes) { capacity = bytes; }
void rigSkip(const char* kernel) { skipped = kernel; }
long rigCount(const char* name) { std::lock_guard<std::mutex> lock(mutex); return counts[name]; }

CUresult cuInit(unsigned flags) { return flags ? Invalid : Success; }
CUresult cuDriverGetVersion(int* version) { return *version = 12010, Success; }
CUresult cuDeviceGetCount(int* count) { return *count = Devices, Success; }
CUresult cuDeviceGet(CUdevice* found, int ordinal) { return *found = ordinal, ordinal < Devices ? Success : Invalid; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return std::snprintf(name, size, "Stand-in"), Success; }
CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice) { return *bytes = capacity, Success; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice d) { return *context = contexts + d, Success; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, Success; }

CUresult cuGetErrorName(CUresult result, const char** name) {
  return *name = result == Faulted ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_INVALID_VALUE", Success;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int processors = 16, major = 75, minor = 76, shared = 97;
  *value = attribute == processors ? 2 : attribute == major ? 8 : attribute == shared ? rig::MaxSharedBytes : 0;
  return *value || attribute == minor ? Success : Invalid;
}

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  return call(nullptr, [&] { return *total = capacity, *free = capacity - std::min(capacity, current->used), Success; });
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t size) {
  return call(nullptr, [&] {
    if (size == 0) return refuse(Invalid, "an allocation of no bytes");
    if (current->used + rounded(size) > capacity) return OutOfMemory;
    current->used += rounded(size);
    *address = (uint64_t)rig::allocations.size() << rig::OffsetBits;
    rig::allocations.push_back({new unsigned char[size], size, device()});
    std::memset(rig::allocations.back().data, 0xff, size);  // NaN
    return Success;
  });
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  return call(nullptr, [&] {
    unsigned char* found = rig::find(address, 1, device());
    if (!found || address % (1ull << rig::OffsetBits)) return refuse(Invalid, "freeing what is no allocation");
    current->used -= rounded(rig::allocations[address >> rig::OffsetBits].size);
    rig::allocations[address >> rig::OffsetBits] = {};
    return delete[] found, Success;
  });
}

CUresult cuMemAllocHost_v2(void** start, size_t size) {
  return call(nullptr, [&] { return *start = new char[size], Success; });
}

CUresult cuMemFreeHost(void* start) {
  return call(nullptr, [&] { return delete[] static_cast<char*>(start), Success; });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return transfer(stream, to, size, [=](unsigned char* found) { counts["copy"]++, std::memcpy(found, from, size); });
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return transfer(stream, from, size, [=](unsigned char* found) { counts["copy"]++, std::memcpy(to, found, size); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return transfer(stream, to, size, [=](unsigned char* found) { std::memset(found, value, size); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return call(nullptr, [&] { return *stream = new CUstream_st{current}, Success; });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return call(stream, [&] { return delete stream, Success; });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(stream, [&] {
    if (stream->capture) return refuse(Capturing, "waiting for a stream during a capture");
    const Work work = std::move(stream->work);
    stream->work.clear();
    for (const auto& task : work) {
      if (std::string problem = task(); !problem.empty()) return refuse(Faulted, problem);
    }
    return Success;
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call(nullptr, [&] {
    const char* ptx = static_cast<const char*>(image);
    if (std::strstr(ptx, "griddepcontrol") || std::strstr(ptx, "cp.async.bulk")) return refuse(Invalid, "the PTX needs compute capability 9.0");
    return *module = new CUmod_st{ptx, current}, Success;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call(nullptr, [&] {
    const auto found = rig::kernels.find(name);
    if (found == rig::kernels.end() || parameterBytes(module->ptx, name) != found->second.argumentBytes) {
      return refuse(NotFound, std::string(name) + " is not in both the sources and the PTX, with arguments of one size");
    }
    return *function = new CUfunc_st{name, found->second, module->context}, Success;
  });
}

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) {
  const int mostDynamicShared = 8;
  return attribute != mostDynamicShared || (unsigned)value > rig::MaxSharedBytes ? Invalid : (f->mostShared = value, Success);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** parameters, void** extra) {
  const unsigned x = config->gridDimX, y = config->gridDimY, z = config->gridDimZ;
  const unsigned threads = config->blockDimX, sharedBytes = config->sharedMemBytes;
  const CUstream stream = config->hStream;
  return call(stream, [&] {
    if (config->numAttrs > 0) return refuse(Invalid, "compute capability 8.0 has no dependent launch");
    if (f->context != current) return refuse(NoContext, f->name + " is of another context");
    if (parameters || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4] || *(size_t*)extra[3] != f->kernel.argumentBytes) {
      return refuse(Invalid, f->name + " takes " + std::to_string(f->kernel.argumentBytes) + " bytes of arguments");
    }
    if (x - 1 >= 0x7fffffff || y - 1 >= 0xffff || z - 1 >= 0xffff || threads - 1 >= f->kernel.maxThreads || threads % 32 ||
        config->blockDimY != 1 || config->blockDimZ != 1 || sharedBytes > f->mostShared) {
      return refuse(Invalid, f->name + " is launched past a limit");
    }
    const std::vector<char> arguments((char*)extra[1], (char*)extra[1] + f->kernel.argumentBytes);
    return add(stream, [=] {
      counts[f->name]++, counts["device " + std::to_string(rig::runningDevice = device())]++;
      const std::string problem = f->name == skipped ? "" : rig::launch(f->kernel, arguments.data(), {x, y, z}, threads, sharedBytes);
      return problem.empty() ? problem : f->name + ": " + problem;
    });
  });
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode) {
  return call(stream, [&] { return stream->capture ? Capturing : (stream->capture = new CUgraph_st, Success); });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call(stream, [&] { return *graph = stream->capture, stream->capture = nullptr, *graph ? Success : Invalid; });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) { return *ready = new CUgraphExec_st{graph->work}, Success; }
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, Success; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return delete graph, Success; }

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  return call(stream, [&] {
    counts["graph"]++;
    if (skipped == "graph") return Success;
    for (const auto& task : graph->work) add(stream, task);
    return Success;
  });
}
}
