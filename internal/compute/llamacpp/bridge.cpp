//go:build llama

#include "bridge.h"

#include <cstdio>
#include <cstring>
#include <exception>
#include <mutex>
#include <string>

extern "C" bool zqWatch(uintptr_t watcher, ggml_tensor *product, bool ask);

namespace {

constexpr size_t kept_bytes = 2048;
std::mutex errors_mutex;
std::string errors;
bool echoing;

void keep(ggml_log_level level, const char *text, void *) {
	if (level != GGML_LOG_LEVEL_ERROR) return;
	if (echoing) fputs(text, stderr);
	std::lock_guard<std::mutex> lock(errors_mutex);
	if (errors.size() < kept_bytes) errors += text;
}

template <typename Call> int32_t guarded(Call call) {
	try {
		return call();
	} catch (const std::exception &e) {
		keep(GGML_LOG_LEVEL_ERROR, e.what(), nullptr);
		return ZQ_THROWN;
	}
}

}  // namespace

void zq_start(bool echo) {
	echoing = echo;
	llama_log_set(keep, nullptr);
	llama_backend_init();
}

char *zq_take_errors(void) {
	std::lock_guard<std::mutex> lock(errors_mutex);
	char *taken = strdup(errors.c_str());
	errors.clear();
	return taken;
}

void zq_hook(llama_context_params *params, zq_hooks *hooks) {
	params->cb_eval_user_data = params->abort_callback_data = hooks;
	params->cb_eval = [](ggml_tensor *node, bool ask, void *data) {
		uintptr_t watcher = static_cast<zq_hooks *>(data)->watcher;
		if (watcher == 0 || (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID)) return !ask;
		return zqWatch(watcher, node, ask);
	};
	params->abort_callback = [](void *data) {
		return __atomic_load_n(&static_cast<zq_hooks *>(data)->cancelled, __ATOMIC_RELAXED) != 0;
	};
}

void zq_cancel(zq_hooks *hooks, int cancelled) { __atomic_store_n(&hooks->cancelled, cancelled, __ATOMIC_RELAXED); }

int32_t zq_decode(llama_context *context, llama_batch batch) {
	return guarded([&] {
		int32_t status = llama_decode(context, batch);
		llama_synchronize(context);
		return status;
	});
}

int32_t zq_tokenize(const llama_vocab *vocabulary, const char *text, int32_t bytes, llama_token *ids, int32_t room) {
	return guarded([&] { return llama_tokenize(vocabulary, text, bytes, ids, room, false, false); });
}
