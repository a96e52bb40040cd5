package report

import (
	"encoding/xml"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/bench"
	web "github.com/zenlm/zq/internal/report/htmlpage"
)

// BenchTest names one of a result's tests, much as llama-bench does.
func BenchTest(r bench.Result, row bench.Row) string {
	name := fmt.Sprintf("tg%d", row.Decode)
	if row.Prompt > 0 {
		name = fmt.Sprintf("pp%d", row.Prompt)
	}
	if row.Depth > 0 {
		name += fmt.Sprintf("@d%d", row.Depth)
	}
	if row.Streams > 1 {
		name += fmt.Sprintf("x%d", row.Streams)
	}
	for _, s := range varying(r) {
		if s.name != "streams" {
			name += fmt.Sprintf(" %s=%s", s.name, s.of(row))
		}
	}
	return name
}

// setting is something that the rows of one run may differ in, beside their lengths.
type setting struct {
	name string
	of   func(bench.Row) string
}

// varying returns the settings that tell a result's rows apart.
func varying(r bench.Result) []setting {
	return slices.DeleteFunc([]setting{
		{"type", func(row bench.Row) string { return row.ModelType[strings.LastIndex(row.ModelType, " ")+1:] }},
		{"threads", func(row bench.Row) string { return strconv.Itoa(row.Threads) }},
		{"kv", func(row bench.Row) string { return row.KeyType }},
		{"streams", func(row bench.Row) string { return strconv.Itoa(row.Streams) }},
	}, func(s setting) bool {
		usual := s.of(r.Rows[0])
		if s.name == "streams" {
			usual = "1"
		}
		return !slices.ContainsFunc(r.Rows, func(row bench.Row) bool { return s.of(row) != usual })
	})
}

// BenchRatio describes a row's speed beside its peer's.
func BenchRatio(row bench.Row) string {
	text := fmt.Sprintf("%.3f", row.Ratio)
	if i := row.Interval; i != nil {
		text += fmt.Sprintf(" (%.3f to %.3f)", i.Low, i.High)
	}
	return text
}

// benchTable returns cells, and the lines to go under them.
func benchTable(r bench.Result) (header []string, rows [][]string, notes []string) {
	first := r.Rows[0]
	header = []string{"test", "tokens", "depth", "rounds", "tokens/s", "first token, ms"}
	if first.Peer != nil {
		header = append(header, "peer tokens/s", "ratio")
	}
	if r.Verdict != "" {
		header = append(header, "verdict")
	}
	settings, columns := varying(r), len(header)
	for i, s := range settings {
		header = slices.Insert(header, 1+i, s.name)
	}
	var memory int64
	for _, test := range r.Rows {
		row := []string{
			"decode", strconv.Itoa(test.Prompt + test.Decode), strconv.Itoa(test.Depth),
			strconv.Itoa(len(test.Nanoseconds)), estimate(test.Mean, &test.Deviation, 2), "",
		}
		if test.Prompt > 0 {
			row[0], row[5] = "prompt", fmt.Sprintf("%.1f", float64(test.MeanNanoseconds)/1e6)
		}
		if test.Peer != nil {
			row = append(row, estimate(test.Peer.Mean, &test.Peer.Deviation, 2), BenchRatio(test), test.Verdict)
		}
		row = row[:columns]
		for i, s := range settings {
			row = slices.Insert(row, 1+i, s.of(test))
		}
		rows, memory = append(rows, row), max(memory, test.Memory)
	}
	facts := []string{first.Model}
	for _, fact := range [][2]string{
		{"type", first.ModelType}, {"threads", fmt.Sprint(first.Threads, " threads")}, {"kv", first.KeyType + " KV"},
	} {
		if !slices.Contains(header, fact[0]) {
			facts = append(facts, fact[1])
		}
	}
	summary := fmt.Sprintf("%s, %s kernels, peak memory %.0f MB",
		strings.Join(facts, ", "), first.Kernels, float64(memory)/1e6)
	notes = []string{summary, first.Machine}
	if first.Interval != nil {
		notes = append(notes, fmt.Sprintf("The ratio is this program's speed over the peer's, with its %g%% interval.",
			100*first.Interval.Confidence))
	}
	if first.OtherMachine != "" {
		notes = append(notes, "The baseline is from another machine: "+first.OtherMachine)
	}
	if r.Verdict != "" {
		notes = append(notes, "verdict: "+r.Verdict)
	}
	return header, rows, notes
}

// Bench reports speeds.
func Bench(r bench.Result) string {
	var p page
	header, rows, notes := benchTable(r)
	p.table("l"+strings.Repeat("r", len(header)-1), header, rows)
	for _, note := range notes {
		p.linef("%s", note)
	}
	return p.String()
}

// BenchMarkdown is Bench for a page such as a CI job's summary.
func BenchMarkdown(r bench.Result) string {
	var p page
	header, rows, notes := benchTable(r)
	rule := append([]string{"---"}, slices.Repeat([]string{"--:"}, len(header)-1)...)
	for _, row := range slices.Concat([][]string{header, rule}, rows) {
		p.linef("| %s |", strings.Join(row, " | "))
	}
	for _, note := range notes {
		p.WriteString("\n" + web.Literal(Printable(note)) + "\n")
	}
	return p.String()
}

// BenchGo writes a line for each sample in Go's benchmark format, which benchstat reads.
// The key "side" tells this program from its peer.
func BenchGo(r bench.Result) string {
	var p page
	first := r.Rows[0]
	p.linef("cpu: %s", first.Machine)
	p.linef("model: %s", first.Model)
	if first.ModelType == r.Rows[len(r.Rows)-1].ModelType {
		p.linef("type: %s", first.ModelType)
	}
	samples := func(side string, speed func(bench.Row) *bench.Speed) {
		p.linef("side: %s", side)
		for _, row := range r.Rows {
			name := "Decode"
			if row.Prompt > 0 {
				name = "Prompt"
			}
			for _, s := range varying(r) {
				if s.name != "threads" && (s.name != "streams" || row.Streams > 1) {
					name += fmt.Sprintf("/%s=%s", s.name, s.of(row))
				}
			}
			for _, sample := range speed(row).Nanoseconds {
				p.linef("Benchmark%s/tokens=%d/depth=%d-%d 1 %d ns/op %.3f tokens/s",
					name, row.Prompt+row.Decode, row.Depth, row.Threads, sample,
					1e9*float64(row.Prompt+row.Decode*row.Streams)/float64(sample))
			}
		}
	}
	if first.Peer != nil {
		samples("peer", func(row bench.Row) *bench.Speed { return row.Peer })
	}
	samples("zq", func(row bench.Row) *bench.Speed { return &row.Speed })
	return p.String()
}

type junitSuite struct {
	XMLName  xml.Name    `xml:"testsuite"`
	Name     string      `xml:"name,attr"`
	Tests    int         `xml:"tests,attr"`
	Failures int         `xml:"failures,attr"`
	Skipped  int         `xml:"skipped,attr"`
	Cases    []junitCase `xml:"testcase"`
}

type junitCase struct {
	Class   string        `xml:"classname,attr"`
	Name    string        `xml:"name,attr"`
	Failure *junitMessage `xml:"failure"`
	Skipped *junitMessage `xml:"skipped"`
	Output  string        `xml:"system-out"`
}

type junitMessage struct {
	Message string `xml:"message,attr"`
}

// BenchJUnit has a case for each test. One that is inconclusive is skipped, or with
// strict is a failure.
func BenchJUnit(r bench.Result, strict bool) string {
	suite := junitSuite{Name: "zq bench", Tests: len(r.Rows)}
	for _, row := range r.Rows {
		c := junitCase{
			Class: Printable(row.Model), Name: BenchTest(r, row),
			Output: estimate(row.Mean, &row.Deviation, 2) + " tokens/s",
		}
		if row.Peer != nil {
			c.Output += ", a ratio of " + BenchRatio(row)
		}
		if row.OtherMachine != "" {
			c.Output += ", to a baseline from another machine: " + Printable(row.OtherMachine)
		}
		switch message := (&junitMessage{row.Verdict + ": " + c.Output}); {
		case row.Verdict == "fail" || row.Verdict == "inconclusive" && strict:
			c.Failure, suite.Failures = message, suite.Failures+1
		case row.Verdict == "inconclusive":
			c.Skipped, suite.Skipped = message, suite.Skipped+1
		}
		suite.Cases = append(suite.Cases, c)
	}
	return suite.text()
}

func (s junitSuite) text() string {
	text, _ := xml.MarshalIndent(s, "", " ") // strings and numbers always encode
	return xml.Header + string(text) + "\n"
}
