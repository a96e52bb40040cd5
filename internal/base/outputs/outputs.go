// Package outputs keeps a command from writing over its own inputs, or one of its outputs
// over another. A command declares its files as it learns of them, in a context, and each
// declaration is checked against all earlier ones before any work is done.
package outputs

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/atomicfile"
)

// Output is a file that a command will write. One without a Path is ignored.
type Output struct {
	// Flag is the option that names it. Outputs of one flag are not compared with each other.
	Flag, Path string
	// Scratch makes it a folder that will be removed, so nothing else may lie in it.
	Scratch bool
	// Work makes it a folder in which no output that is declared so far may lie. Inputs may.
	Work bool
	// Guarded says that its writer replaces only a file that it knows for its own. It may then lie
	// in a subfolder of a checkpoint.
	Guarded bool
}

// Main returns the outputs that -o stands for.
func Main(paths ...string) []Output {
	all := make([]Output, len(paths))
	for i, path := range paths {
		all[i] = Output{Flag: "-o", Path: path}
	}
	return all
}

type declared struct {
	inputs  []string
	outputs []Output
}

type contextKey struct{}

// Declare adds to the files that the context knows of. It fails if an output would harm another
// file or cannot be written. An input that is a folder stands for the files below it,
// and one that does not exist, such as a hub id or "", for none.
func Declare(ctx context.Context, inputs []string, outputs ...Output) (context.Context, error) {
	all, err := extend(ctx, inputs, outputs)
	if err != nil {
		return ctx, err
	}
	var paths []string
	for _, output := range outputs {
		if output.Path != "" && !output.Scratch && !output.Work {
			paths = append(paths, output.Path)
		}
	}
	return context.WithValue(ctx, contextKey{}, all), atomicfile.Check(0, paths...)
}

// Distinct is the check of Declare alone. It touches no folder, and the context does not learn of the outputs.
func Distinct(ctx context.Context, outputs ...Output) error {
	_, err := extend(ctx, nil, outputs)
	return err
}

func extend(ctx context.Context, inputs []string, outputs []Output) (declared, error) {
	earlier, _ := ctx.Value(contextKey{}).(declared)
	all := declared{slices.Concat(earlier.inputs, inputs), slices.Concat(earlier.outputs, outputs)}
	all.outputs = slices.DeleteFunc(all.outputs, func(o Output) bool { return o.Path == "" })
	if len(all.outputs) == 0 {
		return all, nil
	}
	return all, all.check()
}

func (d declared) check() error {
	byName, existing := map[string]Output{}, fileSet{}
	for _, output := range d.outputs {
		if output.Scratch || output.Work {
			if err := d.checkFolder(output); err != nil {
				return err
			}
			continue
		}
		name := canonical(output.Path)
		if other, taken := byName[name]; taken && other.Flag != output.Flag {
			return fmt.Errorf("%s and %s both name the file %s: give each its own",
				other.Flag, output.Flag, output.Path)
		}
		byName[name] = output
		existing.add(output)
	}
	if len(existing) == 0 {
		return nil
	}
	for _, input := range d.inputs {
		if err := existing.spare(input); err != nil {
			return err
		}
	}
	return nil
}

func (d declared) checkFolder(folder Output) error {
	root := canonical(folder.Path)
	for _, output := range d.outputs {
		if output.Flag != "-o" && isBelow(canonical(output.Path), root) { // the work in the folder has "-o" too
			return fmt.Errorf("%s %s is in %s, where zq keeps its work: choose another output",
				output.Flag, output.Path, folder.Path)
		}
	}
	for _, input := range d.inputs {
		if folder.Scratch && input != "" && isBelow(canonical(input), root) {
			return fmt.Errorf("%s is in %s, which zq removes when it is done: move it out", input, folder.Path)
		}
	}
	return nil
}

// isBelow takes canonical paths.
func isBelow(path, folder string) bool {
	const separator = string(filepath.Separator)
	return strings.HasPrefix(path, strings.TrimSuffix(folder, separator)+separator)
}

// canonical returns one spelling for all names that lead to a path, which need not exist.
func canonical(path string) string {
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		folder, name := filepath.Split(path)
		if target, err := filepath.EvalSymlinks(folder + "."); err == nil {
			folder = target
		}
		resolved = filepath.Join(folder, name)
	}
	if !filepath.IsAbs(resolved) {
		current, _ := os.Getwd() // without it, a relative name is still comparable with others
		current, _ = filepath.EvalSymlinks(current)
		resolved = filepath.Join(current, resolved)
	}
	if runtime.GOOS == "darwin" || runtime.GOOS == "windows" {
		return strings.ToLower(resolved)
	}
	return resolved
}

// fileSet has the outputs that exist, by size and mtime, so that few need to be compared.
type fileSet map[[2]int64][]existingOutput

type existingOutput struct {
	Output
	info fs.FileInfo
}

func keyOf(info fs.FileInfo) [2]int64 { return [2]int64{info.Size(), info.ModTime().UnixNano()} }

func (s fileSet) add(output Output) {
	if info, err := os.Stat(output.Path); err == nil && !info.IsDir() {
		s[keyOf(info)] = append(s[keyOf(info)], existingOutput{output, info})
	}
}

// spare returns an error if an output is the input, or one of the files in it.
func (s fileSet) spare(input string) error {
	info, err := os.Stat(input)
	if err != nil {
		return nil
	}
	if !info.IsDir() {
		return s.spareFile(input, info)
	}
	entries, _ := os.ReadDir(input) // whoever reads the folder says why that fails
	for _, entry := range entries {
		path := filepath.Join(input, entry.Name())
		info, err := os.Stat(path)
		if err != nil {
			continue
		}
		if err := s.spareFile(path, info); err != nil && !isProduct(path) {
			return err
		}
	}
	return s.spareSubfolders(input)
}

// spareSubfolders goes by names, since a folder may hold any number of files.
func (s fileSet) spareSubfolders(input string) error {
	root := canonical(input)
	for _, outputs := range s {
		for _, output := range outputs {
			// In the hub's cache, a file of a checkpoint is a link that leads out of its folder.
			named := filepath.Join(canonical(filepath.Dir(output.Path)), filepath.Base(output.Path))
			within := isBelow(named, root) || isBelow(canonical(output.Path), root)
			if within && !output.Guarded && !isProduct(output.Path) {
				return fmt.Errorf("%s %s is a file of the input %s: choose another output",
					output.Flag, output.Path, input)
			}
		}
	}
	return nil
}

func (s fileSet) spareFile(input string, info fs.FileInfo) error {
	for _, output := range s[keyOf(info)] {
		if os.SameFile(output.info, info) {
			return fmt.Errorf("%s %s is the same file as the input %s: choose another output",
				output.Flag, output.Path, input)
		}
	}
	return nil
}

// isProduct reports whether a file is of a kind that zq writes. People keep those beside a
// checkpoint's own files, and write them again.
func isProduct(path string) bool {
	if slices.Contains([]string{".gguf", ".delta", ".dat", ".html"}, strings.ToLower(filepath.Ext(path))) {
		return true
	}
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()              // it was only read
	start, _ := io.ReadAll(io.LimitReader(file, 32)) // what cannot be read is no product
	isPlanOrBaseline := bytes.HasPrefix(bytes.TrimLeft(start, "{ \r\n"), []byte(`"zq_`))
	return isPlanOrBaseline || bytes.HasPrefix(start, []byte("GGUF"))
}
