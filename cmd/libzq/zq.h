/* The C interface of libzq. Requests and events are JSON in UTF-8: see docs/bindings.md.
 * Every function may be called from any thread. */
#ifndef ZQ_H
#define ZQ_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Starts a call in the background, and returns its handle. A bad request fails through its events. */
uint64_t zq_start(char *request);

/* Returns the call's next event, which the caller frees with zq_free. It returns NULL if none comes
 * within the time; a negative time waits for ever. An event with "result" or "error" is the last. */
char *zq_next(uint64_t call, int32_t milliseconds);

/* Cancels the call if it still runs, waits until it has cleaned up, and frees its handle. */
void zq_end(uint64_t call);

void zq_free(char *event);

#ifdef __cplusplus
}
#endif

#endif
