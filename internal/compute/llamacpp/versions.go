package llamacpp

import (
	"fmt"
	"strings"
	"unsafe"
)

// parameters has room for a llama_model_params or a llama_context_params, which are passed by value and differ
// between versions. It is always a function's last argument, so the bytes past their end do no harm.
type parameters struct{ words [24]uint64 }

// layout has the offsets of some fields in a struct of llama.h, by their names there.
type layout map[string]int

// version is a llama.cpp whose header the layouts were checked against.
type version struct {
	name           string
	model, context layout
	// tiledAttention says that its flash attention is the faster way on a CPU too.
	tiledAttention bool
	splitsTensors  bool
}

var (
	release1 = version{
		name: "llama.cpp 1.0", tiledAttention: true, splitsTensors: true,
		model: layout{
			"devices": 0, "tensor_buft_overrides": 8, "n_gpu_layers": 16, "split_mode": 20, "tensor_split": 40,
			"vocab_only": 72, "use_extra_bufts": 74,
		},
		context: layout{
			"n_ctx": 0, "n_batch": 4, "n_ubatch": 8, "n_seq_max": 12, "n_threads": 28, "n_threads_batch": 32,
			"pooling_type": 44, "flash_attn_type": 52, "cb_eval": 88, "cb_eval_user_data": 96, "type_k": 104,
			"type_v": 108, "embeddings": 144, "offload_kqv": 145, "no_perf": 146, "op_offload": 147,
			"swa_full": 148, "kv_unified": 149,
		},
	}
	build9222 = version{
		name: "llama.cpp b9222", splitsTensors: true,
		model: layout{
			"devices": 0, "tensor_buft_overrides": 8, "n_gpu_layers": 16, "split_mode": 20, "tensor_split": 32,
			"vocab_only": 64, "use_extra_bufts": 69,
		},
		context: layout{
			"n_ctx": 0, "n_batch": 4, "n_ubatch": 8, "n_seq_max": 12, "n_threads": 20, "n_threads_batch": 24,
			"pooling_type": 36, "flash_attn_type": 44, "cb_eval": 80, "cb_eval_user_data": 88, "type_k": 96,
			"type_v": 100, "embeddings": 120, "offload_kqv": 121, "no_perf": 122, "op_offload": 123,
			"swa_full": 124, "kv_unified": 125,
		},
	}
	// linkedVersion must follow go.mod.
	linkedVersion = version{
		name: "llama.cpp of ollama 0.17.4",
		model: layout{
			"devices": 0, "tensor_buft_overrides": 8, "n_gpu_layers": 16, "split_mode": 20, "tensor_split": 32,
			"vocab_only": 64, "use_extra_bufts": 68,
		},
		context: layout{
			"n_ctx": 0, "n_batch": 4, "n_ubatch": 8, "n_seq_max": 12, "n_threads": 16, "n_threads_batch": 20,
			"pooling_type": 28, "flash_attn_type": 36, "cb_eval": 72, "cb_eval_user_data": 80, "type_k": 88,
			"type_v": 92, "embeddings": 112, "offload_kqv": 113, "no_perf": 114, "op_offload": 115,
			"swa_full": 116, "kv_unified": 117,
		},
	}
)

// identify returns the version of a library, and a name for its build. Before 1.0 only its ggml has a number.
func identify(find finder) (v *version, build string, err error) {
	ask := func(name string) string {
		var call func() string
		if address := find(name); address != 0 {
			bind(&call, address)
			return call()
		}
		return ""
	}
	return recognize(ask("llama_version"), ask("ggml_version"), ask("ggml_commit"))
}

func recognize(llama, ggml, commit string) (v *version, build string, err error) {
	const checked = "zq was checked only with llama.cpp 1.0 and b9222"
	switch {
	case strings.HasPrefix(llama, "1.0."):
		return &release1, fmt.Sprintf("llama.cpp %s (%s)", llama, commit), nil
	case llama != "":
		return nil, "", fmt.Errorf("it is llama.cpp %s, and %s", llama, checked)
	case ggml == "0.12.0":
		return &build9222, fmt.Sprintf("%s (%s)", build9222.name, commit), nil
	case ggml != "":
		return nil, "", fmt.Errorf("it is a llama.cpp with ggml %s, and %s", ggml, checked)
	}
	return nil, "", fmt.Errorf("it names no version, and %s", checked)
}

// structure is a struct of llama.h on its way to a call.
type structure struct {
	parameters
	layout
}

// field returns the place of a field, which must have the type that the header gives it.
func field[T any](s *structure, name string) *T {
	offset, known := s.layout[name]
	if !known {
		panic("no layout has " + name)
	}
	return (*T)(unsafe.Add(unsafe.Pointer(&s.words), offset))
}

func (s *structure) setNumber(name string, value int) { *field[int32](s, name) = int32(value) }
func (s *structure) setFlag(name string, value bool)  { *field[bool](s, name) = value }

// setPointer does not keep what it points to alive.
func (s *structure) setPointer(name string, to unsafe.Pointer) {
	*field[uintptr](s, name) = uintptr(to)
}

func (l *library) modelParameters() *structure { return &structure{l.ModelDefaults(), l.model} }

func (l *library) contextParameters() *structure { return &structure{l.ContextDefaults(), l.context} }

// checkLayouts looks for the known defaults at their offsets, so that a build with other fields is not misread.
func (l *library) checkLayouts() error {
	model, context := l.modelParameters(), l.contextParameters()
	for _, s := range []struct {
		*structure
		numbers map[string]int32
		flags   map[string]byte
	}{
		{model, map[string]int32{"split_mode": 1}, map[string]byte{"vocab_only": 0, "use_extra_bufts": 1}},
		{
			context,
			map[string]int32{
				"n_ctx": 512, "n_batch": 2048, "n_ubatch": 512, "n_seq_max": 1, "n_threads": 4, "n_threads_batch": 4,
				"pooling_type": -1, "flash_attn_type": -1, "type_k": 1, "type_v": 1,
			},
			map[string]byte{
				"embeddings": 0, "offload_kqv": 1, "no_perf": 1, "op_offload": 1, "swa_full": 1, "kv_unified": 0,
			},
		},
	} {
		for name := range s.layout {
			number, isNumber := s.numbers[name]
			flag, isFlag := s.flags[name]
			if isNumber && *field[int32](s.structure, name) != number ||
				isFlag && *field[byte](s.structure, name) != flag {
				return fmt.Errorf("its parameter %s is not where %s has it", name, l.name)
			}
		}
	}
	return l.checkTensors()
}

func (l *library) checkTensors() error {
	arena := l.NewArena(arenaParameters{bytes: 3 * l.TensorOverhead(), noAlloc: true})
	defer l.FreeArena(arena)
	weights, x := l.NewMatrix(arena, 0, 3, 5), l.NewMatrix(arena, 0, 3, 7)
	product := l.SetName(l.Multiply(arena, weights, x), "product")
	if product.shape != [4]int64{5, 7, 1, 1} || product.strides[1] != 20 || product.sources[0] != weights ||
		product.sources[1] != x || string(product.name[:8]) != "product\x00" {
		return fmt.Errorf("its tensors are not laid out as those of %s", l.name)
	}
	l.plainProduct = product.operation
	return nil
}
