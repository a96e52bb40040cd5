//go:build llama

// The table of calls into the llama.cpp that is linked in.

#include <cstdint>
#include <cstring>
#include <exception>

#include "ggml-alloc.h"
#include "llama.h"

namespace {

ggml_log_callback logger;

void set_log(ggml_log_callback callback, void *data) {
	logger = callback;
	llama_log_set(callback, data);
}

// An exception that reaches Go ends the process, so these two calls return INT32_MIN in its place.
template <typename Call> int32_t guarded(Call call) {
	try {
		return call();
	} catch (const std::exception &e) {
		logger(GGML_LOG_LEVEL_ERROR, e.what(), nullptr);
		return INT32_MIN;
	}
}

int32_t decode(llama_context *context, llama_batch batch) {
	return guarded([&] { return llama_decode(context, batch); });
}

int32_t tokenize(const llama_vocab *rules, const char *text, int32_t bytes, llama_token *ids, int32_t room, bool add, bool parse) {
	return guarded([&] { return llama_tokenize(rules, text, bytes, ids, room, add, parse); });
}

#define AS(name, function) {#name, reinterpret_cast<uintptr_t>(function)}
#define CALL(name) AS(name, name)

const struct {
	const char *name;
	uintptr_t address;
} calls[] = {
	AS(llama_log_set, set_log),
	AS(llama_decode, decode),
	AS(llama_tokenize, tokenize),
	AS(llama_set_adapter_cvec, llama_apply_adapter_cvec),
	CALL(llama_backend_init),
	CALL(llama_print_system_info),
	CALL(llama_model_default_params),
	CALL(llama_model_load_from_file),
	CALL(llama_model_free),
	CALL(llama_model_has_encoder),
	CALL(llama_model_has_decoder),
	CALL(llama_model_is_diffusion),
	CALL(llama_model_is_recurrent),
	CALL(llama_model_is_hybrid),
	CALL(llama_model_n_embd),
	CALL(llama_model_n_layer),
	CALL(llama_model_n_swa),
	CALL(llama_model_n_cls_out),
	CALL(llama_model_get_vocab),
	CALL(llama_vocab_n_tokens),
	CALL(llama_vocab_get_add_bos),
	CALL(llama_vocab_get_add_eos),
	CALL(llama_token_to_piece),
	CALL(llama_context_default_params),
	CALL(llama_init_from_model),
	CALL(llama_free),
	CALL(llama_attach_threadpool),
	CALL(llama_set_abort_callback),
	CALL(llama_synchronize),
	CALL(llama_get_logits_ith),
	CALL(llama_get_embeddings_seq),
	CALL(llama_get_memory),
	CALL(llama_memory_seq_rm),
	CALL(llama_memory_seq_cp),
	CALL(llama_memory_seq_pos_min),
	CALL(llama_memory_seq_pos_max),
	CALL(llama_state_seq_get_size_ext),
	CALL(llama_state_seq_get_data_ext),
	CALL(llama_state_seq_set_data_ext),
	CALL(ggml_backend_load_all_from_path),
	CALL(ggml_backend_dev_count),
	CALL(ggml_backend_dev_get),
	CALL(ggml_backend_dev_by_type),
	CALL(ggml_backend_dev_type),
	CALL(ggml_backend_dev_description),
	CALL(ggml_backend_dev_memory),
	CALL(ggml_backend_dev_backend_reg),
	CALL(ggml_backend_reg_name),
	CALL(ggml_backend_reg_get_proc_address),
	CALL(ggml_backend_cpu_buffer_type),
	CALL(ggml_threadpool_params_init),
	CALL(ggml_backend_dev_init),
	CALL(ggml_backend_free),
	CALL(ggml_backend_supports_op),
	CALL(ggml_backend_graph_compute),
	CALL(ggml_backend_alloc_ctx_tensors),
	CALL(ggml_backend_buffer_free),
	CALL(ggml_backend_buffer_is_host),
	CALL(ggml_backend_tensor_set),
	CALL(ggml_backend_tensor_get),
	CALL(ggml_init),
	CALL(ggml_free),
	CALL(ggml_tensor_overhead),
	CALL(ggml_graph_overhead_custom),
	CALL(ggml_new_graph_custom),
	CALL(ggml_build_forward_expand),
	CALL(ggml_new_tensor_2d),
	CALL(ggml_mul_mat),
	CALL(ggml_set_name),
	CALL(ggml_nbytes),
	CALL(ggml_op_name),
	CALL(ggml_is_empty),
};

}  // namespace

extern "C" uintptr_t zq_linked_call(const char *name) {
	for (const auto &call : calls) {
		if (strcmp(call.name, name) == 0) return call.address;
	}
	return 0;
}
