package bench

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/measure/synthetic"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/job"
)

// Options says what to measure. Each prompt length and each decode length is a
// test at each depth; a length of 0 is skipped.
type Options struct {
	job.Settings
	// Model is a GGUF file, a checkpoint folder or a hub id.
	Model string
	// Shape, in place of Model, is "qwen3-0.6b", "qwen3-4b", "qwen3-moe", "qwen3.5-0.8b", "qwen3.5-4b",
	// "qwen3.5-moe", "gemma4-e2b", "gemma4-moe", "gpt-oss" or "llama3-8b": a model of
	// that size with random weights, in the named mix Type ("" means Q4_K_M), or in each
	// of several with commas between them. It is kept as the GGUF file Save, if that is set.
	Shape, Type, Save string
	// Prompts are numbers of tokens to take in at once; nil means 512.
	Prompts []int
	// Decodes are numbers of tokens to generate one by one; nil means 128.
	Decodes []int
	// Depths are numbers of tokens already in the context; nil means 0.
	Depths []int
	// Streams are numbers of sequences to decode together; nil means 1.
	Streams []int
	// KVTypes are "auto", "f32", "f16" or "q8_0", for the cache of keys and values; nil means "auto".
	KVTypes []string
	// ThreadCounts, if not nil, are each tried in place of Threads.
	ThreadCounts []int
	// Repetitions of each test; 0 means 5. A gate may add more.
	Repetitions int

	// Peer is a llama-bench or a zq program to take turns with, on the same model.
	// PeerArguments are added to its command line.
	Peer          string
	PeerArguments []string
	// Self is a zq program that stands in for this one against a zq peer. Each side then
	// starts afresh for each turn, so that neither keeps a lucky place in memory.
	Self string
	// Baseline is a file from SaveBaseline to compare with, in place of a peer.
	Baseline, SaveBaseline string

	// MaxRegression, if not nil, is the share of the peer's or the baseline's speed,
	// from 0 to 1, that a test may lose.
	MaxRegression *float64
	// TimeLimit is how long a gate may go on adding repetitions to tests whose verdict is
	// unclear; 0 means 5 minutes.
	TimeLimit time.Duration
}

// settled is Options, checked and parsed, with the defaults filled in.
type settled struct {
	Options
	tests []Row // of each model
	shape synthetic.Shape
	mixes []mix.Mix
	saved *baseline // or nil
}

func (o Options) settle() (s settled, err error) {
	s.tests, err = o.listTests()
	if err != nil {
		return s, err
	}
	if err := o.contradiction(); err != nil {
		return s, err
	}
	o.Repetitions, o.TimeLimit = cmp.Or(o.Repetitions, 5), cmp.Or(o.TimeLimit, 5*time.Minute)
	s.Options = o
	if o.Shape != "" {
		s.shape, err = synthetic.Parse(o.Shape)
		for name := range strings.SplitSeq(cmp.Or(o.Type, "Q4_K_M"), ",") {
			m, typeErr := mix.Parse(strings.TrimSpace(name))
			s.mixes = append(s.mixes, m)
			err = cmp.Or(err, typeErr)
		}
		if err != nil {
			return s, usageerr.Mark(err)
		}
	}
	if o.Baseline != "" {
		s.saved, err = readBaseline(o.Baseline)
		if err != nil {
			return s, err
		}
	}
	return s, o.checkPeer()
}

func (o Options) contradiction() error {
	switch gate := o.MaxRegression; {
	case (o.Model == "") == (o.Shape == ""):
		return usageerr.Errorf("give either a model (a GGUF file, a checkpoint folder or a hub id) or --shape")
	case o.Shape == "" && o.Type+o.Save != "":
		return usageerr.Errorf("--type and --save are for the random model of --shape: leave them out")
	case o.Save != "" && strings.Contains(o.Type, ","):
		return usageerr.Errorf("--save keeps one model, but --type names several: give one")
	case o.Peer != "" && o.Adapters != nil:
		return usageerr.Errorf("--peer would run the model without --lora or --delta: " +
			"merge it first, with \"zq convert\"")
	case o.Peer != "" && o.Baseline != "":
		return usageerr.Errorf("--peer and --baseline both say what to compare with: give one")
	case gate != nil && o.Peer+o.Baseline == "":
		return usageerr.Errorf("--max-regression has nothing to compare with: add --peer or --baseline")
	case gate != nil && !(*gate >= 0 && *gate < 1):
		return usageerr.Errorf("--max-regression is %g%%, but must be at least 0%% and under 100%%", 100**gate)
	case o.TimeLimit < 0:
		return usageerr.Errorf("--time-limit cannot be negative")
	case o.SaveBaseline != "" && o.Repetitions == 1:
		return usageerr.Errorf("one repetition tells nothing of a baseline's noise: raise -r")
	}
	return nil
}

// maxStreams keeps a slip of the finger from taking all memory.
const maxStreams = 1024

func orUsual[T any](values []T, usual T) []T {
	if len(values) == 0 {
		return []T{usual}
	}
	return values
}

func (o Options) listTests() (tests []Row, err error) {
	lengths, err := o.lengths()
	if err != nil {
		return nil, err
	}
	if err := usageerr.NotNegative("-t", o.ThreadCounts...); err != nil {
		return nil, err
	}
	for _, threads := range orUsual(o.ThreadCounts, o.Threads) {
		for _, name := range orUsual(o.KVTypes, "auto") {
			cache, err := engine.ParseCacheType(name)
			if err != nil {
				return nil, err
			}
			for _, row := range lengths {
				row.Threads, row.cache = parallel.Threads(threads), cache
				tests = append(tests, row)
			}
		}
	}
	return tests, nil
}

// lengths returns the tests that differ in their numbers of tokens.
func (o Options) lengths() ([]Row, error) {
	err := cmp.Or(usageerr.NotNegative("-p", o.Prompts...), usageerr.NotNegative("-n", o.Decodes...),
		usageerr.NotNegative("-d", o.Depths...), usageerr.NotNegative("-r", o.Repetitions))
	if longest := slices.Max(slices.Concat(o.Prompts, o.Decodes, o.Depths, []int{0})); longest > engine.MaxTokens {
		err = usageerr.Errorf("-p, -n and -d can be at most %d, not %d", engine.MaxTokens, longest)
	}
	if slices.ContainsFunc(o.Streams, func(n int) bool { return n < 1 || n > maxStreams }) {
		err = usageerr.Errorf("--streams must be from 1 to %d", maxStreams)
	}
	var rows []Row
	for _, depth := range orUsual(o.Depths, 0) {
		for _, tokens := range orUsual(o.Prompts, 512) {
			rows = append(rows, Row{Prompt: tokens, Depth: depth, Streams: 1})
		}
		for _, tokens := range orUsual(o.Decodes, 128) {
			for _, streams := range orUsual(o.Streams, 1) {
				rows = append(rows, Row{Decode: tokens, Depth: depth, Streams: streams})
			}
		}
	}
	rows = slices.DeleteFunc(rows, func(r Row) bool { return r.Prompt+r.Decode == 0 })
	if err == nil && len(rows) == 0 {
		err = usageerr.Errorf("there is nothing to measure: make -p or -n more than 0")
	}
	return rows, err
}
