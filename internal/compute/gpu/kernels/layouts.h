// The kernels of one layout. Each layout is a module of its own, so that the driver compiles only those that a model has.
#pragma once
#include "lone.h"
#include "staged.h"

#define FLOAT_LAYOUT(name, ...)                                                      \
  EARLY_KERNEL(narrow_##name, 512, Product) { multiply<__VA_ARGS__, 1, Direct>(a); } \
  EARLY_KERNEL(wide_##name, 256, Product) { multiply<__VA_ARGS__, 4, Direct>(a); }

#define QUANTIZED_LAYOUT(name, ...)                                                  \
  EARLY_KERNEL(lone_##name, 512, Lone) { multiplyLone<__VA_ARGS__>(a); }             \
  EARLY_KERNEL(narrow_##name, 512, Product) { multiply<__VA_ARGS__, 1, Copied>(a); } \
  EARLY_KERNEL(wide_##name, 256, Product) { multiply<__VA_ARGS__, 4, Copied>(a); }   \
  EARLY_KERNEL(staged_##name, 256, Product) { multiplyStaged<__VA_ARGS__>(a); }
