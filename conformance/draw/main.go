// Command draw shows the conformance tests what the grammar of a JSON Schema allows. It reads a list of cases from
// standard input, and writes a list of results.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/grammar"
	"github.com/zenlm/zq/internal/decode/grammar/grammartest"
)

const longestText = 4000

type request struct {
	Schema json.RawMessage
	// Draws is how many texts to draw, and Texts are to be tried.
	Draws int
	Texts []string
}

type result struct {
	Refusal string `json:"refusal"`
	// Fault is a dead end, or a failure while a text was drawn.
	Fault    string   `json:"fault"`
	Drawn    []string `json:"drawn"`
	Accepted []bool   `json:"accepted"`
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "draw:", err)
		os.Exit(1)
	}
}

func run() error {
	var requests []request
	if err := json.NewDecoder(os.Stdin).Decode(&requests); err != nil {
		return err
	}
	results := make([]result, len(requests))
	for i, r := range requests {
		document, err := pyjson.Parse(r.Schema)
		if err != nil {
			return err
		}
		results[i] = try(document, r, rand.New(rand.NewPCG(1, uint64(i))))
	}
	return json.NewEncoder(os.Stdout).Encode(results)
}

var (
	patterns = regexp.MustCompile(`"pattern(Properties)?": ?\{?"(\\.|[^"\\])*"`)
	words    = regexp.MustCompile(`[\w.:/-]{2,}`)
)

func try(document any, r request, random *rand.Rand) result {
	// Random bytes would never come upon the word that a pattern wants.
	quoted := strings.ReplaceAll(strings.Join(patterns.FindAllString(string(r.Schema), -1), " "), `\`, "")
	w := grammartest.NewWriter(slices.Compact(slices.Sorted(slices.Values(words.FindAllString(quoted, -1))))...)
	b := grammar.NewBuilder(context.Background(), w.Vocabulary)
	g, err := b.Build(b.JSON(document, grammar.End))
	if err != nil {
		return result{Refusal: err.Error()}
	}
	done := result{Drawn: []string{}, Accepted: []bool{}}
	for _, text := range r.Texts {
		m := g.Start()
		m.Take(text)
		done.Accepted = append(done.Accepted, m.Complete())
	}
	for range r.Draws {
		text, complete, err := w.Draw(g, random, longestText)
		if err != nil {
			done.Fault = err.Error()
		}
		if complete {
			done.Drawn = append(done.Drawn, text)
		}
	}
	return done
}
