package main

import (
	"encoding/xml"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// TestMain lets the test program stand in for zq, as a peer.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && !strings.HasPrefix(os.Args[1], "-") {
		main()
	}
	m.Run()
}

const quickBench = "bench model -p 4 -n 0 -t 1 "

func TestAnotherZqIsAPeer(t *testing.T) {
	self, err := os.Executable()
	testenv.Must(t, err)
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	t.Setenv("ZQ_PEER", "absent") // which the children must not see
	sh := shell{executable: self}
	row := result[[]bench.Row](sh.run(t, quickBench+"-r 2 --json --kernels go --peer", self))[0]
	inside := row.Interval.Low < row.Ratio && row.Ratio < row.Interval.High
	if len(row.Nanoseconds) != 2 || len(row.Peer.Nanoseconds) != 2 || row.Memory <= 0 || !inside {
		t.Errorf("the row is %+v", row)
	}
	sh.run(t, quickBench+"--peer-arg --unheard --peer", self).exits(exitError, "--unheard")
}

// withSamples saves the baseline of quickBench with other timings.
func withSamples(t *testing.T, samples string) string {
	zq(t, quickBench+"-r 2 --save-baseline base.json").exits(0)
	timings := regexp.MustCompile(`(?s)"samples_ns": \[.*?\]`)
	text := timings.ReplaceAllString(string(testenv.ReadFile(t, "base.json")), `"samples_ns": [`+samples+`]`)
	return "--max-regression 5% -r 8 --time-limit 0 --baseline " + writeFile(t, "base.json", text)
}

func TestGateExitCodesAndFormats(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	const days, instant, unclear = "1000000000000000, 1000000000000001", "1, 1", "1, 1000000000000"
	zq(t, quickBench+withSamples(t, days)).exits(0).prints("verdict: pass", "99% interval")
	zq(t, quickBench+withSamples(t, instant)+" --json").exits(exitGate, "pp4", "5%").prints(`"verdict":"fail"`)
	gate := quickBench + withSamples(t, unclear)
	zq(t, gate).exits(0, "inconclusive", "--time-limit").prints("verdict: inconclusive")
	zq(t, gate+" --format GO").exits(0).
		prints("side: peer\nBenchmarkPrompt/tokens=4/depth=0-1 1 1 ns/op 4000000000.000 tokens/s\n", "side: zq\n")

	const name = "a|b<i>&*" // it must stay text
	if err := os.Rename("model", name); err != nil {
		t.Skipf("this system does not allow the name %q: %v", name, err)
	}
	gate = strings.Replace(gate, "model", name, 1)
	zq(t, gate+" --format markdown").exits(0).prints("| prompt | 4 | 0 | 8 |", `a\|b\<i\>\&\*`)
	for flags, failures := range map[string]int{"": 0, " --inconclusive fail": 1} {
		var suite struct {
			Failures int `xml:"failures,attr"`
			Skipped  int `xml:"skipped,attr"`
			Case     struct {
				Class string `xml:"classname,attr"`
			} `xml:"testcase"`
		}
		text := zq(t, gate+" --format junit"+flags).exits(failures * exitGate).stdout
		err := xml.Unmarshal([]byte(text), &suite)
		if err != nil || suite.Failures != failures || suite.Skipped != 1-failures || suite.Case.Class != name {
			t.Errorf("the report is %s (%v)", text, err)
		}
	}
}

func TestBenchUsage(t *testing.T) {
	for flags, want := range map[string]string{
		"m --peer p --max-regression 0.05": "5%",
		"m --peer p --max-regression NaN%": "5%",
		"m --max-regression 5%":            "--baseline",
		"m --format csv":                   "junit",
		"m --json --format go":             "--json",
		"m --inconclusive maybe":           "fail",
		"m --time-limit soon":              "--time-limit",
		"--shape gpt":                      "qwen3-4b",
		"--shape qwen3-4b --type Q9":       "Q9",
		"m --shape qwen3-4b":               "either",
		"":                                 "no model",
	} {
		zq(t, "bench "+flags).exits(exitUsage, want)
	}
}

func TestListsAndKernels(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	const lists = "bench --flash-attn model -p 0 -n 2 -r 1 -t 1,2 --kv-type f16,q8_0 --streams 2 --flash-attn on"
	zq(t, lists).exits(0).prints("threads", "kv", "streams", "q8_0")
	zq(t, lists+" --format junit").exits(0).prints(`name="tg2x2 threads=2 kv=q8_0"`)
	zq(t, lists+" --format go").exits(0).prints("BenchmarkDecode/kv=f16/streams=2/tokens=2/depth=0-2 ")
	zq(t, "info model -t 1,2").exits(exitUsage, "only bench")
	zq(t, "run model -p a --kv-type q4_0").exits(exitUsage, "--kv-type", "q8_0")
	zq(t, "bench model --tokens 3").exits(exitUsage, "bench kernels")
	zq(t, "bench kernels --peer x").exits(exitUsage, "./kernels")
	zq(t, "bench kernels --type q4_k --matrix 512x256 --tokens 2 -r 1").exits(0).
		prints("Q4_K", "512 x 256", "Limits: memory")
}
