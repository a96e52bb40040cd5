// What Go cannot do itself: catch C++ exceptions, and be called back cheaply.
#include <stdint.h>
#include <stdlib.h>

#include "ggml-cpu.h"
#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

// zq_hooks is read by llama.cpp's threads. watcher is a cgo.Handle, or 0.
typedef struct {
	uintptr_t watcher;
	int cancelled;
} zq_hooks;

// zq_start sends llama.cpp's errors to zq_take_errors, and with echo to standard error too.
void zq_start(bool echo);
// zq_take_errors returns those since the last call, for the caller to free.
char *zq_take_errors(void);

void zq_hook(struct llama_context_params *params, zq_hooks *hooks);
void zq_cancel(zq_hooks *hooks, int cancelled);

// ZQ_THROWN is returned in place of an exception.
#define ZQ_THROWN INT32_MIN
int32_t zq_decode(struct llama_context *context, struct llama_batch batch);
int32_t zq_tokenize(const struct llama_vocab *vocabulary, const char *text, int32_t bytes, llama_token *ids, int32_t room);

#ifdef __cplusplus
}
#endif
