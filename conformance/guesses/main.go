// Command guesses prints, as JSON, two guesses of a model's MTP head after each prefix of the tokens on its input.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/job"
)

func main() {
	if err := run(context.Background(), os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, path string) error {
	var tokens []int32
	if err := json.NewDecoder(os.Stdin).Decode(&tokens); err != nil {
		return err
	}
	m, err := engine.Open(ctx, path, job.Settings{Threads: 1, Device: "cpu"})
	if err != nil {
		return err
	}
	defer m.Close()
	if err := m.UseDraft(); err != nil {
		return err
	}
	session, err := m.NewSession(ctx)
	if err != nil {
		return err
	}
	var all [][]int32
	for seen := 1; seen < len(tokens); seen++ {
		if _, err := session.Next(ctx, tokens[:seen]); err != nil {
			return err
		}
		guessed, err := session.Guess([]int32{tokens[seen]}, 2)
		if err != nil {
			return err
		}
		all = append(all, guessed[1:])
	}
	return json.NewEncoder(os.Stdout).Encode(all)
}
