package main

import (
	"cmp"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

// parse returns the flags that a command would run with.
func (s shell) parse(words string) (line commandLine, err error) {
	settings := &resolver{getenv: s.getenv}
	parser, err := process{stdout: io.Discard, stderr: io.Discard}.parser(&line, settings, func(int) {})
	if err == nil {
		_, err = parser.Parse(strings.Fields(words))
	}
	return line, cmp.Or(settings.err, err)
}

func TestPrecedence(t *testing.T) {
	t.Chdir(t.TempDir())
	type values struct {
		Chunks     int
		Pure       bool
		TensorType []string
	}
	const top = "chunks = 1\npure = true\ntensor_type = ['a{1,2}=q8_0', 'b=f16']\n"
	const table = "[quantize]\nchunks = 2\npure = false\ntensor-type = 'c=f16'\n[eval]\nchunks = 9\n"
	sh, words := shell{env: map[string]string{}}, "quantize m"
	for _, step := range []struct {
		config, variables, flags string
		want                     values
	}{
		{top, "ZEN_CONFIG=zq.toml", "", values{1, true, []string{"a{1,2}=q8_0", "b=f16"}}},
		{top + table, "", "", values{2, false, []string{"c=f16"}}},
		{top + table, "ZEN_CHUNKS=3 ZEN_PURE=1 ZEN_TENSOR_TYPE=d{1,2}=f16 ZQ_CHUNKS=", "",
			values{3, true, []string{"d{1,2}=f16"}}},
		{top + table, "ZQ_CHUNKS=4 ZQ_PURE=False ZQ_TENSOR_TYPE=e=f16", "", values{4, false, []string{"e=f16"}}},
		{top + table, "", " --chunks 0 --pure --tensor-type f=f16 --tensor-type g=f16",
			values{0, true, []string{"f=f16", "g=f16"}}},
	} {
		writeFile(t, "zq.toml", step.config)
		for _, pair := range strings.Fields(step.variables) {
			name, value, _ := strings.Cut(pair, "=")
			sh.env[name] = value
		}
		line, err := sh.parse(words + step.flags)
		testenv.Must(t, err)
		got := values{line.Quantize.Chunks, line.Quantize.Pure, line.Quantize.TensorType}
		if !reflect.DeepEqual(got, step.want) {
			t.Errorf("with %v%s the values are %+v, want %+v", sh.env, step.flags, got, step.want)
		}
	}
}

func TestConfigAsEditorsSaveIt(t *testing.T) {
	t.Chdir(t.TempDir())
	const config = "# Größe\nModel = 'm'\nthreads = 3\n\n" +
		"[Bench]\nn_prompt = [8, 1_024]\nn-gen = 4\nn-depth = '0, 9'\n[eval]\nmax-kld = 1e-7\n"
	windows := "\ufeff" + strings.ReplaceAll(config, "\n", "\r\n")
	var utf16 []byte
	for _, r := range windows {
		utf16 = append(utf16, byte(r), byte(r>>8))
	}
	sh := shell{env: map[string]string{"ZQ_CONFIG": "absent.toml"}}
	for _, content := range []string{config, windows, string(utf16)} {
		writeFile(t, "zq.toml", content)
		line, err := sh.parse("--config zq.toml bench")
		testenv.Must(t, err)
		b := line.Bench
		if !slices.Equal(line.Threads.list, []int{3}) || b.model() != "m" ||
			!slices.Equal(slices.Concat(b.Prompts, b.Decodes, b.Depths), []int{8, 1024, 4, 0, 9}) {
			t.Errorf("%q gives %+v", content, b)
		}
		line, err = sh.parse("eval other --config zq.toml")
		testenv.Must(t, err)
		if *line.Eval.MaxKLD != 1e-7 || line.Eval.model() != "other" {
			t.Errorf("%q gives %+v", content, line.Eval)
		}
	}
}

func TestAFlagDisplacesSettingsThatContradictIt(t *testing.T) {
	sh := shell{env: map[string]string{"ZQ_IMATRIX": "i.gguf", "ZQ_CTX": "64", "ZQ_MODEL": "m"}}
	for words, want := range map[string]string{
		"--no-calibration": "", "--calibration a.txt": "", "--no-calibration=false": "i.gguf",
	} {
		line, err := sh.parse("quantize " + words)
		testenv.Must(t, err)
		if line.Quantize.Imatrix != want {
			t.Errorf("with %s the imatrix is %q", words, line.Quantize.Imatrix)
		}
	}
	line, err := sh.parse("imatrix --merge a b -o c")
	testenv.Must(t, err)
	if line.Imatrix.Ctx != 0 || line.Imatrix.Model != "" ||
		!slices.Equal(line.Imatrix.Arguments, []string{"a", "b"}) {
		t.Errorf("a merge has %+v", line.Imatrix)
	}
	line, err = sh.parse("bench --peer-arg -fa --peer-arg -t --peer-arg --no-warmup")
	testenv.Must(t, err)
	if len(line.Bench.PeerArg) != 3 {
		t.Errorf("the peer's arguments are %q", line.Bench.PeerArg)
	}
}

func TestBadSettingsNameWhereTheyAre(t *testing.T) {
	t.Chdir(t.TempDir())
	for content, want := range map[string]string{
		"max_kdl = 1":                          "max_kdl",
		"[evl]\nctx = 1":                       "evl",
		"[eval]\npure = true":                  "eval.pure",
		"config = 'other.toml'":                `"config"`,
		"max-kld = 1\nmax_kld = 2":             "twice",
		"\n\nctx = ":                           "line 3",
		"[eval]\nctx = 'many'":                 `"eval.ctx"`,
		"ctx = 1.5":                            "1.5",
		"ctx =\u00a01":                         `\u00a0`,
		"base = ['a', 'b']":                    `"base"`,
		"file = [1]":                           `"file"`,
		"json = 'perhaps'":                     "perhaps",
		strings.Repeat("\n", maxConfigBytes+1): "larger",
	} {
		zq(t, "eval m.gguf --config", writeFile(t, "zq.toml", content)).exits(exitUsage, "zq.toml", want)
	}
	zq(t, "version --config absent.toml").exits(exitUsage, "absent.toml")
	zq(t, "eval --help --config absent.toml").exits(0)
	for _, name := range []string{"ZQ_THREADS", "ZEN_JSON"} {
		shell{env: map[string]string{name: "many"}}.run(t, "version").exits(exitUsage, name, "many")
	}
}

func FuzzConfig(f *testing.F) {
	for _, seed := range []string{
		"threads = 2\n[bench]\nn-gen = [1, 2]\npeer-arg = ['-x']",
		"json = [true]", "model = 1979-05-27", "[[bench]]", "bench.peer = {a = 1}",
	} {
		f.Add([]byte(seed))
	}
	path := filepath.Join(f.TempDir(), "zq.toml")
	// Building the parser takes far longer than a parse, so all runs share one.
	sh, settings := shell{env: map[string]string{"ZQ_CONFIG": path}}, new(resolver)
	parser, err := process{stdout: io.Discard, stderr: io.Discard}.parser(new(commandLine), settings, func(int) {})
	testenv.Must(f, err)
	f.Fuzz(func(t *testing.T, content []byte) {
		testenv.Must(t, os.WriteFile(path, content, 0o644))
		*settings = resolver{getenv: sh.getenv}
		_, err := parser.Parse([]string{"bench", "m"})
		if err := cmp.Or(settings.err, err); err != nil && !strings.Contains(err.Error(), path) {
			t.Errorf("the error does not name the file: %v", err)
		}
	})
}

func TestDevicesAreReadInEachSpelling(t *testing.T) {
	config := testenv.WriteFile(t, "zen.toml", "[cuda]\ndevices = [0, 0]\n")
	zq(t, "version --config", config).exits(2, `--device-map is "0,0"`)
	shell{env: map[string]string{"ZEN_DEVICE_MAP": "0:3,1"}}.run(t, "version").exits(2, `--device-map is "0:3,1"`)
	twoGPUs := shell{env: map[string]string{"ZEN_DEVICE_MAP": "cuda:0, cuda:1"}}
	twoGPUs.run(t, "info --devices").exits(0).prints("cpu", "cuda")
}
