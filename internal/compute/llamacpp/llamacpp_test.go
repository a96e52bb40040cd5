package llamacpp

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

func needLibrary(t *testing.T) {
	if testenv.LlamaLibrary() == "" && !Linked {
		t.Skip("there is no libllama: set ZQ_TEST_LLAMA_LIB")
	}
	testenv.Must(t, Load(testenv.LlamaLibrary()))
}

func TestOnlyCheckedVersionsAreTaken(t *testing.T) {
	for _, c := range []struct {
		llama, ggml string
		want        *version
	}{
		{"1.0.0-dev", "1.0.0", &release1},
		{"1.0.7", "1.0.0", &release1},
		{"", "0.12.0", &build9222},
		{"1.1.0", "1.0.0", nil},
		{"0.9.0", "0.12.0", nil},
		{"", "0.11.0", nil},
		{"", "", nil},
	} {
		got, _, err := recognize(c.llama, c.ggml, "commit")
		if got != c.want || (err == nil) != (c.want != nil) {
			t.Errorf("%q with ggml %q gives %v, %v", c.llama, c.ggml, got, err)
		}
	}
}

func TestWhatIsNoLibraryIsRefusedByName(t *testing.T) {
	if !callsC {
		t.Skip("this build loads no library")
	}
	text := testenv.WriteFile(t, "libllama.so", "text")
	for _, path := range []string{text, t.TempDir(), filepath.Join(t.TempDir(), "absent")} {
		if err := Load(path); err == nil || !strings.Contains(err.Error(), "--llama-lib "+path) {
			t.Errorf("%s gives %v", path, err)
		}
	}
}

func TestTheFoldersOfAProgramOnThePathAreSearched(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the files have Linux's names")
	}
	prefix, err := filepath.EvalSymlinks(t.TempDir())
	testenv.Must(t, err)
	want := filepath.Join(prefix, "lib", "libllama.so.1")
	for _, path := range []string{"bin/llama-server", "lib/libllama-common.so", "lib/libllama.so.1"} {
		testenv.Must(t, os.MkdirAll(filepath.Dir(filepath.Join(prefix, path)), 0o755))
		testenv.Must(t, os.WriteFile(filepath.Join(prefix, path), nil, 0o755))
	}
	t.Setenv("PATH", filepath.Join(prefix, "bin"))
	for _, folder := range usualFolders() {
		if got, err := locate(folder); err == nil {
			if got != want {
				t.Errorf("%s is found first", got)
			}
			return
		}
	}
	t.Error("nothing is found")
}

func TestAnotherVersionsLayoutFailsTheCheck(t *testing.T) {
	needLibrary(t)
	for _, v := range []*version{&release1, &build9222, &linkedVersion} {
		other := *lib
		other.version = v
		if err := other.checkLayouts(); (err == nil) != (v == lib.version) {
			t.Errorf("%s read as %s gives %v", lib.name, v.name, err)
		}
	}
}

// cSize returns C's spelling of the sizes in a function's type, as the template below takes them.
func cSize(f reflect.Type) string {
	size := func(t reflect.Type) string {
		switch t {
		case reflect.TypeFor[string]():
			return "8"
		case reflect.TypeFor[parameters]():
			return "any_struct"
		}
		return fmt.Sprint(t.Size())
	}
	sizes := []string{"0"}
	if f.NumOut() > 0 {
		sizes[0] = size(f.Out(0))
	}
	for in := range f.Ins() {
		sizes = append(sizes, size(in))
	}
	return strings.Join(sizes, ", ")
}

const headerPrelude = `
#include <cstddef>
#include <type_traits>
#include "ggml-alloc.h"
#include "llama.h"
constexpr size_t any_struct = 999;
template <typename T> constexpr size_t size_of() {
	if constexpr (std::is_void_v<T>) return 0;
	else if constexpr (std::is_same_v<T, llama_model_params> || std::is_same_v<T, llama_context_params>)
		return any_struct;
	else return sizeof(T);
}
template <size_t... sizes> struct sizes_are {};
template <typename R, typename... A> sizes_are<size_of<R>(), size_of<A>()...> sizes_of(R (*)(A...));
`

func TestTheLayoutsAndTheCallsAreTheHeaders(t *testing.T) {
	needLibrary(t)
	folders := filepath.SplitList(os.Getenv("ZQ_TEST_LLAMA_INCLUDE"))
	if len(folders) == 0 {
		t.Skip("there are no headers: set ZQ_TEST_LLAMA_INCLUDE to the folders of llama.h and ggml.h")
	}
	source := headerPrelude
	holds := func(format string, values ...any) {
		source += "static_assert(" + fmt.Sprintf(format, values...) + ");\n"
	}
	var b batch
	var x tensor
	for name, fields := range map[string]layout{
		"llama_model_params": lib.model, "llama_context_params": lib.context,
		"llama_batch": {
			"token": int(unsafe.Offsetof(b.tokens)), "pos": int(unsafe.Offsetof(b.positions)),
			"n_seq_id": int(unsafe.Offsetof(b.owners)), "seq_id": int(unsafe.Offsetof(b.slots)),
			"logits": int(unsafe.Offsetof(b.wanted)),
		},
		"ggml_tensor": {
			"buffer": int(unsafe.Offsetof(x.buffer)), "ne": int(unsafe.Offsetof(x.shape)),
			"nb": int(unsafe.Offsetof(x.strides)), "op": int(unsafe.Offsetof(x.operation)),
			"src": int(unsafe.Offsetof(x.sources)), "data": int(unsafe.Offsetof(x.data)),
			"name": int(unsafe.Offsetof(x.name)),
		},
	} {
		for field, offset := range fields {
			holds("offsetof(%s, %s) == %d", name, field, offset)
		}
	}
	holds("sizeof(llama_model_params) <= %d && sizeof(llama_context_params) <= %[1]d", unsafe.Sizeof(parameters{}))
	holds("sizeof(ggml_threadpool_params) <= %d && GGML_MAX_N_THREADS == %d", poolParameterBytes, maxThreads)
	holds("GGML_LOG_LEVEL_ERROR == %d && LLAMA_POOLING_TYPE_RANK == %d", errorLevel, rankPooling)
	holds("GGML_BACKEND_DEVICE_TYPE_GPU == %d && GGML_BACKEND_DEVICE_TYPE_IGPU == %d", gpuType, integratedType)
	holds("LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY == %d && LLAMA_FLASH_ATTN_TYPE_DISABLED == 0", recurrentState)
	for number, mode := range SplitModes {
		if mode != "tensor" || lib.splitsTensors {
			holds("LLAMA_SPLIT_MODE_%s == %d", strings.ToUpper(mode), number)
		}
	}
	for call := range reflect.TypeFor[calls]().Fields() {
		name := call.Tag.Get("c")
		if call.Type.Kind() == reflect.Uintptr {
			holds("std::is_same_v<decltype(&%s), bool (*)(const ggml_tensor *)>", name)
			continue
		}
		if lib.version == &linkedVersion {
			name = strings.Replace(name, "llama_set_adapter", "llama_apply_adapter", 1)
		}
		holds("std::is_same_v<decltype(sizes_of(%s)), sizes_are<%s>>", name, cSize(call.Type))
	}
	compiler := exec.Command("c++", "-std=c++17", "-fsyntax-only", "-w", "-x", "c++", "-")
	for _, folder := range folders {
		compiler.Args = append(compiler.Args, "-I"+folder)
	}
	compiler.Stdin = strings.NewReader(source)
	if said, err := compiler.CombinedOutput(); err != nil {
		t.Errorf("%v:\n%s", err, said)
	}
}
