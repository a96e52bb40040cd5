//go:build llama

// ggml calls its AMX code wherever -march has AMX, but no Go package of the module compiles that.
#if defined(__AMX_INT8__) && defined(__AVX512VNNI__)
#include "amx/amx.cpp"
#include "amx/mmq.cpp"
#endif
