package sample

import (
	"cmp"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// byteVocabulary has a token for each byte.
type byteVocabulary struct{}

func (byteVocabulary) IsStop(int32) bool        { return false }
func (byteVocabulary) EOS() (int32, bool)       { return -1, false }
func (byteVocabulary) Piece(token int32) []byte { return []byte{byte(token)} }

func (byteVocabulary) Encode(text string, _ bool) (tokens []int32, err error) {
	for _, b := range []byte(text) {
		tokens = append(tokens, int32(b))
	}
	return tokens, nil
}

type failer interface{ Fatal(...any) }

func start(t failer, s Settings, size int) *Sampler {
	chain, err := NewChain(s, byteVocabulary{}, size)
	if err != nil {
		t.Fatal(err)
	}
	return chain.NewSampler(0)
}

func draws(t failer, o Plain, logits []float32, history []int32, count int) []int32 {
	o.Seed = cmp.Or(o.Seed, new(uint64(0)))
	s, ids := start(t, o.Settings(), len(logits)), make([]int32, count)
	for i := range ids {
		id, err := s.Draw(logits, history)
		if err != nil {
			t.Fatal(err)
		}
		ids[i] = id
	}
	return ids
}

// plainProbabilities applies each step in turn to a fully sorted list.
func plainProbabilities(o Plain, logits []float32, history []int32) []float64 {
	values := make([]float64, len(logits))
	var order []int
	for id, logit := range logits {
		order, values[id] = append(order, id), float64(logit)
		if !slices.Contains(history[max(len(history)-*o.RepeatLastN, 0):], int32(id)) {
			continue
		}
		values[id] = float64(logit * float32(o.RepeatPenalty))
		if logit > 0 {
			values[id] = float64(logit / float32(o.RepeatPenalty))
		}
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(values[b], values[a]) })
	softmax := func(temperature float64) []float64 {
		p, total := make([]float64, len(logits)), 0.0
		for _, id := range order {
			p[id] = math.Exp((values[id] - values[order[0]]) / temperature)
			total += p[id]
		}
		for id := range p {
			p[id] /= total
		}
		return p
	}
	if o.TopK > 0 {
		order = order[:min(o.TopK, len(order))]
	}
	p, sum := softmax(1), 0.0
	for i, id := range order {
		sum += p[id]
		if sum >= o.TopP && o.TopP < 1 {
			order = order[:i+1]
			break
		}
	}
	floor := p[order[0]] * o.MinP
	order = slices.DeleteFunc(order, func(id int) bool { return p[id] < floor })
	return softmax(o.Temperature)
}

func TestEqualsThePlainMethod(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		logit := rapid.Map(rapid.IntRange(-40, 40), func(n int) float32 { return float32(n) / 8 }) // with many ties
		size := rapid.IntRange(1, 400).Draw(t, "size")
		logits := rapid.SliceOfN(logit, size, size).Draw(t, "logits")
		history := rapid.SliceOf(rapid.Int32Range(0, int32(size-1))).Draw(t, "history")
		// Top-p is irrational, or a run of ties could end exactly on it.
		o := Plain{
			Temperature: rapid.Float64Range(0.05, 3).Draw(t, "temperature"), TopK: rapid.IntRange(0, 500).Draw(t, "k"),
			TopP:          rapid.SampledFrom([]float64{1, 3 / math.Pi, 1 / math.E, 1e-9}).Draw(t, "p"),
			MinP:          rapid.SampledFrom([]float64{0, 0.05, 1}).Draw(t, "min"),
			RepeatPenalty: rapid.SampledFrom([]float64{1, 1.25, 0.5}).Draw(t, "penalty"),
			RepeatLastN:   new(rapid.IntRange(0, 8).Draw(t, "n")),
			Seed:          new(rapid.Uint64().Draw(t, "seed")),
		}
		before, p, random := slices.Clone(logits), plainProbabilities(o, logits, history), splitMix(*o.Seed)
		for _, got := range draws(t, o, logits, history, 50) {
			want := 0
			for left := random.uniform() - p[0]; left >= 0; left -= p[want] {
				want++
			}
			if int(got) != want {
				t.Fatalf("drew %d, want %d", got, want)
			}
		}
		if !slices.Equal(logits, before) {
			t.Fatal("the logits were changed")
		}
	})
}

func TestFrequencies(t *testing.T) {
	var logits []float32
	for _, p := range []float64{0.1, 0.4, 0.2, 0, 0.3} {
		logits = append(logits, float32(math.Log(p)))
	}
	for _, c := range []struct {
		o    Plain
		want []float64
	}{
		{Plain{Temperature: 1}, []float64{0.1, 0.4, 0.2, 0, 0.3}},
		{Plain{Temperature: 0.5}, []float64{1. / 30, 16. / 30, 4. / 30, 0, 9. / 30}},
		// Top-p sees the shares of what top-k left, and neither it nor min-p sees the temperature.
		{Plain{Temperature: 1, TopK: 3, TopP: 0.75}, []float64{0, 4. / 7, 0, 0, 3. / 7}},
		{Plain{Temperature: 0.5, TopP: 0.75}, []float64{0, 16. / 29, 4. / 29, 0, 9. / 29}},
		{Plain{Temperature: 1e9, MinP: 0.6}, []float64{0, 0.5, 0, 0, 0.5}},
		{Plain{Temperature: 1e-320}, []float64{0, 1, 0, 0, 0}},
	} {
		const count = 20_000
		got := make([]float64, len(logits))
		for _, id := range draws(t, c.o, logits, nil, count) {
			got[id] += 1.0 / count
		}
		near := func(a, b float64) bool { return math.Abs(a-b) < 0.012 && (a == 0) == (b == 0) }
		if !slices.EqualFunc(got, c.want, near) {
			t.Errorf("%+v: %.3f, want %.3f", c.o, got, c.want)
		}
	}
}

func TestGreedyAndRepeatPenalty(t *testing.T) {
	for _, c := range []struct {
		logits  []float32
		history []int32
		lastN   int
		want    int32
	}{
		{[]float32{1, 3, 3, 2}, nil, 64, 1},
		{[]float32{1, 3, 2}, []int32{1}, 64, 2},
		{[]float32{1, 3, 2}, []int32{1}, 0, 1},
		{[]float32{1, 3, 2}, []int32{1, 0}, 1, 1},
		{[]float32{1, 3, 2}, []int32{1, 0}, -1, 2},
		{[]float32{1, 5, 2}, []int32{1, 1, 1}, 64, 1},
		{[]float32{-3, -2}, []int32{1}, 64, 0},
	} {
		got := draws(t, Plain{RepeatPenalty: 2, RepeatLastN: &c.lastN, TopP: 0.1}, c.logits, c.history, 1)[0]
		if got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

// The values come from the same method in Python, with its own exp.
func TestSeedGivesTheSameTokensEverywhere(t *testing.T) {
	logits := make([]float32, 1000)
	for id := range logits {
		logits[id] = float32(id*7919%1009) / 64
	}
	got := draws(t, Plain{Temperature: 0.8, TopK: 200, TopP: 0.95, MinP: 0.05, Seed: new(uint64(42))}, logits, nil, 12)
	if want := []int32{752, 152, 277, 343, 33, 858, 218, 798, 343, 620, 198, 508}; !slices.Equal(got, want) {
		t.Errorf("drew %v, want %v", got, want)
	}
}

func TestExp(t *testing.T) {
	for x := 0.0; x > negligible; x -= 0.003 {
		if got, want := exp(x), math.Exp(x); math.Abs(got/want-1) > 1e-9 || got > 1 {
			t.Fatalf("exp(%v) = %v, want %v", x, got, want)
		}
	}
}

func TestBadInputIsNamed(t *testing.T) {
	nan, inf := math.NaN(), math.Inf(1)
	for name, wrong := range map[string][]Settings{
		"temperature":           {{Temperature: new(-1.0)}, {Temperature: &nan}, {Temperature: &inf}},
		"top_p":                 {{TopP: new(1.1)}, {TopP: &nan}},
		"min_p":                 {{MinP: new(-0.1)}, {MinP: new(2.0)}},
		"top_k":                 {{TopK: new(-2)}},
		"repeat_penalty":        {{RepeatPenalty: new(-1.0)}},
		"repeat_last_n":         {{RepeatLastN: new(-2)}},
		"mirostat":              {{Mirostat: new(3)}},
		"samplers":              {{Samplers: []string{"sparkle"}}, {Samplers: slices.Repeat([]string{"xtc"}, 33)}},
		"dry_sequence_breakers": {{DryBreakers: make([]string, 65)}},
		"logit_bias":            {{Bias: map[int32]float32{9: 1}}, {Bias: map[int32]float32{0: float32(inf)}}},
	} {
		for _, s := range wrong {
			if _, err := NewChain(s, byteVocabulary{}, 9); err == nil || !strings.HasPrefix(err.Error(), name+" ") {
				t.Errorf("%s: error %v", name, err)
			}
		}
	}
	for want, logits := range map[string][]float32{
		"token 1 is NaN": {9, float32(nan)}, "token 100 is NaN": append(make([]float32, 100), float32(nan)),
		"token 1 is +Inf": {0, float32(inf)}, "no token": {Banned, Banned},
	} {
		for _, temperature := range []float64{0, 1} {
			s := start(t, Settings{Temperature: &temperature, RepeatPenalty: new(1.1)}, len(logits))
			if _, err := s.Draw(logits, []int32{1}); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("error %v, want %q", err, want)
			}
		}
	}
}

func TestAnyValidSettingsDrawATokenThatIsNotBanned(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		number := func(values ...float64) *float64 { return new(rapid.SampledFrom(values).Draw(t, "number")) }
		count := func(values ...int) *int { return new(rapid.SampledFrom(values).Draw(t, "count")) }
		size := func() *float64 { return number(0, 1e-320, 0.7, 3, largest) }
		share := func() *float64 { return number(0, 1e-320, 0.3, 1) }
		settings := Settings{
			Temperature: number(0, 1e-320, 1, math.MaxFloat64), DynatempRange: size(), DynatempExponent: size(),
			TopK: count(-1, 1, 3, math.MaxInt), TopP: share(), MinP: share(), TypicalP: share(), TopNSigma: size(),
			XTCProbability: share(), XTCThreshold: share(), MinKeep: count(0, 2, math.MaxInt),
			RepeatPenalty: size(), RepeatLastN: count(-1, 3, math.MaxInt), Presence: number(0, -largest, largest),
			Frequency: number(0, -largest, largest), CountRecent: new(rapid.Bool().Draw(t, "recent")),
			DryMultiplier: size(), DryBase: number(1, largest), DryAllowedLength: count(0, 2, math.MaxInt),
			DryLastN: count(-1, 5), Mirostat: count(0, 0, 0, 1, 2), MirostatTau: size(), MirostatEta: size(),
			AdaptiveTarget: share(), AdaptiveDecay: number(0, 0.99), Seed: new(int64(1)),
			Samplers: rapid.SliceOfN(rapid.SampledFrom(slices.Sorted(maps.Keys(stepsByName))), 0, 12).Draw(t, "steps"),
		}
		logit := rapid.SampledFrom([]float32{Banned, -math.MaxFloat32, -90, 0, 0.5, 1, 30, math.MaxFloat32})
		logits := append(rapid.SliceOfN(logit, 3, 40).Draw(t, "logits"), 0)
		history := rapid.SliceOfN(rapid.Int32Range(0, 2), 0, 60).Draw(t, "history")
		s := start(t, settings, len(logits))
		for range 4 {
			token, err := s.Draw(logits, history)
			if err != nil || logits[token] == Banned || !(s.Probability(token) > 0) {
				t.Fatalf("drew %d, with the chance %v and the error %v", token, s.Probability(token), err)
			}
			s.Accept(token)
			history = append(history, token)
		}
	})
}

var typical = map[string]Settings{
	"greedy":      {Temperature: new(0.0)},
	"default":     Settings{RepeatPenalty: new(1.1)}.Over(LlamaDefaults()),
	"top-p":       {TopP: new(0.95)},
	"temperature": {},
	"unusual":     {TypicalP: new(0.9), DryMultiplier: new(1.0), XTCProbability: new(1.0), DynatempRange: new(0.2)},
}

func largeLogits() []float32 {
	random, logits := rand.New(rand.NewPCG(1, 2)), make([]float32, 151_936)
	for id := range logits {
		logits[id] = float32(3 * random.NormFloat64())
	}
	return logits
}

func TestDrawDoesNotAllocate(t *testing.T) {
	logits, history := largeLogits(), []int32{1, 2, 3}
	for name, o := range typical {
		s := start(t, o, len(logits))
		if got := testing.AllocsPerRun(3, func() { _, _ = s.Draw(logits, history) }); got > 0 {
			t.Errorf("%s: %v allocations", name, got)
		}
	}
}

func BenchmarkDraw(b *testing.B) {
	logits, history := largeLogits(), []int32{1, 2, 3}
	for name, o := range typical {
		b.Run(name, func(b *testing.B) {
			s := start(b, o, len(logits))
			for b.Loop() {
				if _, err := s.Draw(logits, history); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
