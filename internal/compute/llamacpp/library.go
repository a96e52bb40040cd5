package llamacpp

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
)

// ErrMissing is wrapped by the error for a machine without a library that zq can use.
var ErrMissing = errors.New("there is no llama.cpp library")

const install = `install one with "brew install llama.cpp" or "conda install -c conda-forge llama.cpp", ` +
	"or build llama.cpp 1.0 and name its libllama with --llama-lib"

var errNoLoader = fmt.Errorf("%w, since this build cannot load one: that needs Linux, macOS or Windows "+
	"on amd64 or arm64, and no nocuda tag", ErrMissing)

// library is a llama.cpp that is ready for use.
type library struct {
	calls
	processorCalls
	*version
	// path is "" for the linked one.
	path, build string
	// plainProduct is the number of the operation MUL_MAT.
	plainProduct int32
}

// A process has one library, since two would share the names of their ggml.
var (
	loading sync.Mutex
	lib     *library
	// failures has the result of each name that gave no library.
	failures = map[string]error{}
)

// Load finds llama.cpp, if that has not been done. It takes a library or its folder, or "" for the linked
// one or else the first that is installed. The rest of the package calls Load("") as it needs to.
func Load(named string) error {
	loading.Lock()
	defer loading.Unlock()
	if lib != nil && named == "" {
		return nil
	}
	if failures[named] == nil {
		failures[named] = loadNamed(named)
	}
	return failures[named]
}

func loadNamed(named string) (err error) {
	switch {
	case !callsC:
		return errNoLoader
	case named == "" && Linked:
		lib, err = start(&library{version: &linkedVersion, build: linkedVersion.name}, linkedCall)
		return err
	case named == "":
		return loadInstalled()
	}
	path, err := locate(named)
	if err == nil && lib == nil {
		err = loadTried(path)
	}
	if err == nil && lib.path != path {
		err = fmt.Errorf("this process has %s already, and can have only one", cmp.Or(lib.path, lib.build))
	}
	if err != nil {
		return fmt.Errorf("--llama-lib %s cannot be used: %w", named, err)
	}
	return nil
}

func loadInstalled() error {
	var refusal error
	for _, folder := range usualFolders() {
		path, err := locate(folder)
		if err != nil {
			continue
		}
		err = loadTried(path)
		if err == nil {
			return nil
		}
		refusal = cmp.Or(refusal, fmt.Errorf("%w but for %s, and %w: %s", ErrMissing, path, err, install))
	}
	return cmp.Or(refusal, fmt.Errorf("%w: %s", ErrMissing, install))
}

// loadTried lets another process load a library first, since one cannot be unloaded, and may crash.
func loadTried(path string) (err error) {
	if err := probe(trial{Library: path}); err != nil {
		return err
	}
	lib, err = loadFile(path)
	return err
}

func loadFile(path string) (*library, error) {
	find, err := openLibrary(path)
	if err != nil {
		return nil, err
	}
	l := &library{path: path}
	l.version, l.build, err = identify(find)
	if err != nil {
		return nil, err
	}
	return start(l, find)
}

func start(l *library, find finder) (*library, error) {
	if err := bindAll(&l.calls, find); err != nil {
		return nil, err
	}
	l.SetLog(callback(keepError), 0)
	if err := l.checkLayouts(); err != nil {
		return nil, err
	}
	// Left to itself, ggml would load back ends from the working folder, which may hold anyone's files.
	for _, folder := range backendFolders(l.path) {
		if l.DeviceOfType(cpuType) == 0 {
			l.LoadBackends(folder)
		}
	}
	processor := l.DeviceOfType(cpuType)
	if processor == 0 {
		return nil, errors.New("its back end for the CPU, ggml-cpu, is not beside it")
	}
	l.Start()
	return l, bindAll(&l.processorCalls, func(name string) uintptr { return l.Procedure(l.Registry(processor), name) })
}

// backendFolders are where a build keeps the back ends that it loads at run time.
func backendFolders(library string) []string {
	if library == "" {
		return nil
	}
	folder := filepath.Dir(library)
	return []string{
		folder, filepath.Join(folder, "..", "bin"), filepath.Join(folder, "..", "libexec"),
		"/opt/homebrew/opt/ggml/libexec", "/usr/local/opt/ggml/libexec",
	}
}

// locate returns the real path of a library, given that or its folder.
func locate(path string) (string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	if info.IsDir() {
		names := map[string]string{"darwin": "libllama*.dylib", "windows": "llama.dll"}
		pattern := cmp.Or(names[runtime.GOOS], "libllama.so*")
		entries, _ := os.ReadDir(path) // a folder that cannot be read has none
		found := ""
		for _, entry := range entries {
			matches, _ := filepath.Match(pattern, entry.Name())
			if isOther, _ := filepath.Match("libllama-*", entry.Name()); matches && !isOther {
				found = cmp.Or(found, entry.Name())
			}
		}
		if found == "" {
			return "", fmt.Errorf("it holds no %s", pattern)
		}
		path = filepath.Join(path, found)
	}
	path, err = filepath.EvalSymlinks(path)
	if err != nil {
		return "", err
	}
	return filepath.Abs(path)
}

// usualFolders are this program's, those that go with the llama.cpp and the Ollama on PATH, and the system's.
func usualFolders() (folders []string) {
	if Prober != "" {
		folders = append(folders, filepath.Dir(Prober))
	}
	for _, program := range []string{"llama-server", "llama-quantize", "llama", "ollama"} {
		path, err := exec.LookPath(program)
		if err == nil {
			path, err = filepath.EvalSymlinks(path)
		}
		if err == nil {
			bin := filepath.Dir(path)
			folders = append(folders, bin, filepath.Join(bin, "..", "lib"),
				filepath.Join(bin, "..", "lib", "ollama"), filepath.Join(bin, "lib", "ollama"))
		}
	}
	if runtime.GOOS == "windows" {
		return folders
	}
	return append(folders, "/opt/homebrew/lib", "/home/linuxbrew/.linuxbrew/lib", "/usr/local/lib", "/usr/lib")
}

// Describe names the library that Load has found, for the user.
func Describe() string {
	if lib.path == "" {
		return lib.build
	}
	return lib.build + " in " + lib.path
}

// Arithmetic is a text that differs between libraries whose results may. Load must have succeeded.
func Arithmetic() string {
	text := lib.build + lib.SystemInfo()
	if info, err := os.Stat(lib.path); err == nil { // builds between two releases have one number
		text += fmt.Sprint(info.Size())
	}
	return text
}
