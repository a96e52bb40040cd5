package bench

import (
	"context"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// The figures are from scipy.stats: ttest_rel, and ttest_ind with equal_var=False.
func TestIntervalsMatchSciPy(t *testing.T) {
	ours, theirs := []int64{100, 104, 98, 110, 101}, []int64{120, 119, 111, 140, 118}
	for name, c := range map[string]struct {
		got       *Interval
		low, high float64
	}{
		"paired":   {paired(ours, theirs).interval(0.95), 1.1159915, 1.2530668},
		"unpaired": {unpaired(ours, theirs[:4]).interval(0.99), 0.9334309, 1.5185113},
	} {
		if math.Abs(c.got.Low-c.low) > 1e-6 || math.Abs(c.got.High-c.high) > 1e-6 {
			t.Errorf("%s: got %+v, want %g to %g", name, *c.got, c.low, c.high)
		}
	}
	if paired(ours[:1], theirs[:1]).interval(0.95) != nil || unpaired(ours[:1], theirs).interval(0.95) != nil {
		t.Error("one sample has an interval")
	}
	if i := unpaired([]int64{5, 5}, []int64{5, 5}).interval(0.95); i.Low != 1 || i.High != 1 {
		t.Errorf("samples without noise give %+v", *i)
	}
}

// simulate gates two tests at 5% on a made-up machine whose speed drifts, jitters by 4%,
// and now and then stalls.
func simulate(t *testing.T, random *rand.Rand, speed float64, timeLimit time.Duration) *runner {
	drift := 0.0
	clock := func(speed float64) timer {
		return func(context.Context, *Row) (int64, error) {
			drift = 0.95*drift + 0.02*random.NormFloat64()
			seconds := math.Exp(drift+0.04*random.NormFloat64()) / speed
			if random.IntN(20) == 0 {
				seconds *= 1.3
			}
			return int64(1e9 * seconds), nil
		}
	}
	r := &runner{ours: clock(speed), theirs: clock(1)}
	r.Repetitions, r.MaxRegression, r.TimeLimit = 1, new(0.05), timeLimit
	r.rows = []Row{{Prompt: 8, Peer: &Speed{}}, {Decode: 8, Peer: &Speed{}}}
	testenv.Must(t, r.takeRounds(t.Context()))
	return r
}

func TestGateOnANoisyMachine(t *testing.T) {
	const runs = 200
	random := rand.New(rand.NewPCG(1, 2))
	for speed, want := range map[float64]string{1: pass, 0.9: fail} {
		wrong := 0
		for range runs {
			if worst(simulate(t, random, speed, time.Hour).rows) != want {
				wrong++
			}
		}
		if wrong > runs/50 {
			t.Errorf("at a speed of %g, %d of %d verdicts are not %q", speed, wrong, runs, want)
		}
	}
	r := simulate(t, rand.New(rand.NewPCG(3, 4)), 0.95, 0)
	if worst(r.rows) != inconclusive || len(r.rows[0].Nanoseconds) != gateRounds {
		t.Errorf("at the limit and with no time, the rows are %+v", r.rows)
	}
}

func TestSidesTakeTurnsAtGoingFirst(t *testing.T) {
	var order string
	side := func(name string) timer {
		return func(context.Context, *Row) (int64, error) {
			order += name
			return 1, nil
		}
	}
	r := &runner{ours: side("a"), theirs: side("b")}
	r.Repetitions, r.rows = 3, []Row{{Prompt: 1, Peer: &Speed{}}}
	testenv.Must(t, r.takeRounds(t.Context()))
	if order != "abbaab" {
		t.Errorf("the order is %s", order)
	}
}

func TestBaselineOfVersion1Gates(t *testing.T) {
	const fixture = "testdata/baseline-version1.json"
	var said string
	o := Options{
		Settings: job.Settings{Threads: 1, Progress: func(e job.Event) { said += e.Message }},
		Model:    testmodel.Write(t, testmodel.Options{}),
		Prompts:  []int{8}, Decodes: []int{4}, MaxRegression: new(0.05), Repetitions: 8,
	}
	text := string(testenv.ReadFile(t, fixture))
	fromWindows := testenv.WriteFile(t, "saved.json", "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"))
	for _, o.Baseline = range []string{fixture, fromWindows} {
		result, err := Run(t.Context(), o)
		testenv.Must(t, err)
		// Its prompt took days, and its decoding nanoseconds.
		rows := result.Rows
		if rows[0].Verdict != pass || rows[1].Verdict != fail || result.Verdict != fail ||
			!strings.Contains(rows[0].OtherMachine, "Abacus") || !strings.Contains(said, "another machine") {
			t.Errorf("the rows are %+v, and the run said %q", rows, said)
		}
	}
	for edit, want := range map[[2]string]string{
		{`version": 1`, `version": 3`}: "upgrade", {"zq_baseline", "other"}: "not a baseline",
		{`"n_threads": 1`, `"n_threads": 9`}: "no test of -p 8",
		{"[10, 11, 10]", "[10]"}:             "test 2", {"[10, 11, 10]", "[10, 0]"}: "test 2",
		{"{", "["}: "--save-baseline",
	} {
		o.Baseline = testenv.WriteFile(t, "edited.json", strings.Replace(text, edit[0], edit[1], 1))
		_, err := Run(t.Context(), o)
		testenv.WantError(t, err, want)
	}
}

func TestSavedBaselineReadsBack(t *testing.T) {
	o := Options{
		Model: testmodel.Write(t, testmodel.Options{}), Prompts: []int{8}, Decodes: []int{2}, Repetitions: 2,
		SaveBaseline: filepath.Join(t.TempDir(), "base.json"),
	}
	first, err := Run(t.Context(), o)
	testenv.Must(t, err)
	o.Baseline = o.SaveBaseline
	_, err = Run(t.Context(), o)
	testenv.WantError(t, err, "same file")
	o.SaveBaseline = ""
	second, err := Run(t.Context(), o)
	testenv.Must(t, err)
	for i, row := range second.Rows {
		if row.Peer.Mean != first.Rows[i].Mean || row.OtherMachine != "" || row.Verdict != "" ||
			row.Interval.Confidence != plainConfidence {
			t.Errorf("against %+v the row is %+v", first.Rows[i], row)
		}
	}
}

func FuzzBaseline(f *testing.F) {
	fixture, err := os.ReadFile("testdata/baseline-version1.json")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(string(fixture))
	f.Fuzz(func(t *testing.T, text string) {
		b, err := readBaseline(testenv.WriteFile(t, "base.json", text))
		for i := 0; err == nil && i < len(b.Tests); i++ {
			got := unpaired([]int64{1, 2}, b.Tests[i].Nanoseconds).interval(gateConfidence)
			if !(got.Low > 0 && got.High < math.MaxFloat64) {
				t.Errorf("the interval is %+v", *got)
			}
		}
	})
}
