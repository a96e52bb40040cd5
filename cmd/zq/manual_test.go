package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// manual returns each page's text, by its path.
func manual(t *testing.T) map[string]string {
	paths, _ := filepath.Glob("../../docs/*.md")
	pages := map[string]string{}
	for _, path := range append(paths, "../../README.md", "../../CONTRIBUTING.md") {
		pages[path] = string(testenv.ReadFile(t, path))
	}
	return pages
}

// stopper cancels a server once it has said where it listens.
type stopper func()

func (s stopper) Write(text []byte) (int, error) {
	s()
	return len(text), nil
}

// The commands to run are those in blocks marked sh, and in the last cell of a table's row. They
// go in their page's order, on a tiny model and little text.
func TestTheManualsCommandsRun(t *testing.T) {
	runnable := regexp.MustCompile("(?s)```sh\n(.*?)```|\\| `(zq [^`]*)` \\|\n")
	checkpoint, count := testmodel.Write(t, testmodel.Options{}), 0
	sh := shell{stdin: "Hello\n", env: map[string]string{
		"ZQ_CHUNKS": "2", "ZQ_EVAL_CHUNKS": "2", "ZQ_MAX_TOKENS": "4", "ZQ_PORT": "0",
		"ZQ_TIME_LIMIT": "0s", "ZQ_JSON": "1",
	}}
	for path, text := range manual(t) {
		t.Run(filepath.Base(path), func(t *testing.T) {
			t.Chdir(t.TempDir())
			testenv.Must(t, os.CopyFS("MODEL", os.DirFS(checkpoint)))
			prose := strings.Repeat("The tide turns twice a day. ", 100)
			writeFile(t, "text.txt", prose)
			writeFile(t, "sharegpt.json", `[{"conversations": [{"from": "human", "value": "`+prose+`"}]}]`)
			testenv.Must(t, os.MkdirAll("ultrachat/data", 0o755))
			writeFile(t, "ultrachat/data/train.jsonl", `{"messages": [{"role": "user", "content": "`+prose+`"}]}`)
			for _, match := range runnable.FindAllStringSubmatch(text, -1) {
				for line := range strings.Lines(match[1] + match[2]) {
					line, _, _ = strings.Cut(line, "#")
					words, ours := strings.CutPrefix(strings.TrimSpace(line), "zq ")
					if !ours {
						continue
					}
					count++
					ctx, stop := context.WithCancel(t.Context())
					var said strings.Builder
					p := process{strings.NewReader(sh.stdin), io.Discard, &said, sh.getenv, ""}
					if strings.HasPrefix(words, "serve") {
						p.stdout = stopper(stop)
					} else if strings.Contains(words, "--format") {
						words += " --json=false"
					}
					code := p.main(ctx, strings.Fields(words))
					if code != 0 && code != exitGate { // a random model may fail a gate
						t.Errorf("zq %s exits with %d: %s", words, code, said.String())
					}
					stop()
				}
			}
		})
	}
	if count < 25 {
		t.Errorf("only %d commands were found", count)
	}
}

func TestTheManualNamesRealFlagsAndPages(t *testing.T) {
	parser, err := process{}.parser(&commandLine{}, &resolver{}, func(int) {})
	testenv.Must(t, err)
	mention := regexp.MustCompile("(?m)(?:^|`)zq ([a-z]+)([^`#\n]*(?:\n  +[^`\n]*)*)")
	flag := regexp.MustCompile(`--([a-z][a-z0-9-]*)`)
	link := regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	for path, text := range manual(t) {
		for _, match := range mention.FindAllStringSubmatch(text, -1) {
			command := slices.IndexFunc(parser.Model.Children, func(n *kong.Node) bool { return n.Name == match[1] })
			if command < 0 { // a sentence
				continue
			}
			known := slices.Concat(parser.Model.Flags, parser.Model.Children[command].Flags)
			for _, name := range flag.FindAllStringSubmatch(match[2], -1) {
				if !slices.ContainsFunc(known, func(f *kong.Flag) bool { return f.Name == name[1] }) {
					t.Errorf("%s: zq %s has no %s", path, match[1], name[0])
				}
			}
		}
		for _, match := range link.FindAllStringSubmatch(text, -1) {
			target := path
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(path), match[1])
			}
			heading := "(?im)^#+ " + strings.ReplaceAll(match[2], "-", "[ ,-]+") + "$"
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", path, err)
			} else if match[2] != "" && !regexp.MustCompile(heading).Match(testenv.ReadFile(t, target)) {
				t.Errorf("%s: %s has no heading %s", path, target, match[2])
			}
		}
	}
}
