//go:build linux && amd64 && !nocuda

package gputest

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"unsafe"

	"github.com/ebitengine/purego"
)

// loadRig loads the stand-in under the driver's name, so that package cuda finds it.
func loadRig() error {
	if _, err := exec.LookPath("g++"); err != nil {
		return fmt.Errorf("%w: the stand-in driver is built with g++", errors.ErrUnsupported)
	}
	path, err := buildRig()
	if err != nil {
		return err
	}
	library, err := purego.Dlopen(path, purego.RTLD_NOW)
	if err != nil {
		return err
	}
	var skip func(*byte)
	purego.RegisterLibFunc(&rig.setMemory, library, "rigSetMemory")
	purego.RegisterLibFunc(&skip, library, "rigSkip")
	purego.RegisterLibFunc(&rig.count, library, "rigCount")
	rig.skip = func(kernel string) { skip(unsafe.StringData(kernel + "\x00")) }
	return nil
}

// buildRig compiles the kernels for the host, unless the cache has a build of the same sources.
func buildRig() (string, error) {
	kernels, _ := filepath.Glob("../kernels/*") // the patterns are valid
	own, _ := filepath.Glob("../rig/*")
	arguments := []string{
		"-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-fPIC", "-shared",
		"-Wl,-soname,libcuda.so.1,-Bsymbolic", "-I../rig", "-x", "c++",
	}
	digest := sha256.New()
	for _, path := range slices.Concat(kernels, own) {
		text, _ := os.ReadFile(path) // a folder counts for nothing
		digest.Write(text)
		if filepath.Ext(path) == ".cu" || filepath.Ext(path) == ".cpp" {
			arguments = append(arguments, path)
		}
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	path := filepath.Join(cache, "zq-tools", fmt.Sprintf("rig-%x.so", digest.Sum(fmt.Append(nil, len(arguments)))[:10]))
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return "", err
	}
	partial := fmt.Sprint(path, os.Getpid())
	if output, err := exec.Command("g++", append(arguments, "-o", partial)...).CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w: %s", err, output)
	}
	return path, os.Rename(partial, path)
}
