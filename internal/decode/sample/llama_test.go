package sample

import (
	"bytes"
	"encoding/json"
	"math"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// testdata/record.py wrote the chances, with llama.cpp's own samplers.
func TestChancesEqualThoseOfLlamaCpp(t *testing.T) {
	for line := range bytes.Lines(testenv.ReadFile(t, "testdata/llama.jsonl")) {
		var c struct {
			Settings json.RawMessage
			History  []int32
			Draws    []struct {
				Logits  []float32
				Chances []float64
				Chosen  int32
			}
		}
		settings := Settings{CountRecent: new(true), DryBreakers: []string{}}
		testenv.Must(t, json.Unmarshal(line, &c))
		testenv.Must(t, json.Unmarshal(c.Settings, &settings))
		s := start(t, settings, len(c.Draws[0].Logits))
		for i, draw := range c.Draws {
			_, err := s.Draw(draw.Logits, c.History)
			testenv.Must(t, err)
			for token, want := range draw.Chances {
				if got := s.Probability(int32(token)); math.Abs(got-want) > 2e-5 {
					t.Errorf("%s, draw %d: token %d has the chance %.5f, want %.5f", c.Settings, i, token, got, want)
				}
			}
			s.Accept(draw.Chosen)
			c.History = append(c.History, draw.Chosen)
		}
	}
}

func TestDRYStopsAtABreaker(t *testing.T) {
	for _, c := range []struct {
		history  string
		breakers []string
		token    byte
		penalty  float64
	}{
		{"abcdXabcd", []string{}, 'X', 4},
		{"abcdXabcd", []string{"b"}, 'X', 1},
		{"abcdXabcd", []string{"c"}, 'X', 0},
		{"abcdXabcd", []string{"ab"}, 'X', 1},
		{"abcdXabcd", []string{"ac"}, 'X', 4},
		{"Xab-cdeXab-cde", []string{"X"}, 'X', 0},
	} {
		s := start(t, Settings{DryMultiplier: new(1.0), DryBase: new(2.0), DryBreakers: c.breakers}, 256)
		history, _ := byteVocabulary{}.Encode(c.history, false)
		_, err := s.Draw(make([]float32, 256), history)
		testenv.Must(t, err)
		if got := math.Log(s.Probability(0) / s.Probability(int32(c.token))); math.Abs(got-c.penalty) > 1e-6 {
			t.Errorf("%+v: the penalty is %v", c, got)
		}
	}
}

func TestPresenceAndFrequencyCountTheAnswerAlone(t *testing.T) {
	s := start(t, Settings{Presence: new(0.5), Frequency: new(0.25), TextBias: map[string]float32{"\x03\x03": 1}}, 4)
	s.Accept(1)
	s.Accept(1)
	_, err := s.Draw(make([]float32, 4), []int32{2, 2, 1, 1})
	testenv.Must(t, err)
	for token, want := range []float64{0, -1, 0, 2} {
		if got := math.Log(s.Probability(int32(token)) / s.Probability(0)); math.Abs(got-want) > 1e-6 {
			t.Errorf("token %d is moved by %v, want %v", token, got, want)
		}
	}
	if got := s.Candidates(3); !slices.Equal(got, []int32{3, 0, 2}) {
		t.Errorf("the candidates are %v", got)
	}
}

func TestAModelsSettingsAreReadAndBadOnesNamed(t *testing.T) {
	var meta gguf.Metadata
	for key, value := range map[string]any{
		"temp": float32(0.5), "top_k": int32(20), "top_p": float32(7), "mirostat": int32(2), "sequence": "top_k;temp",
	} {
		meta.Set("general.sampling."+key, value)
	}
	recommended, unusable := Recommended(&meta)
	got, _ := json.Marshal(Settings{TopK: new(3)}.Over(recommended, LlamaDefaults()))
	const want = `{"temperature":0.5,"top_k":3,"top_p":0.95,"min_p":0.05,"mirostat":2,"samplers":["top_k","temp"]}`
	if string(got) != want || len(unusable) != 1 {
		t.Errorf("the settings are %s, and unusable are %v", got, unusable)
	}
}
