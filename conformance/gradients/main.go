// Command gradients shows the conformance tests the backward pass. It reads
// {"Tokens": [...], "Labels": [...], "Fast": false} and writes that chunk's
// engine.Sensitivity, both as JSON.
//
//	gradients MODEL
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/job"
)

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "gradients:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) != 1 {
		return errors.New("name one model")
	}
	var request struct {
		Tokens, Labels []int32
		Fast           bool
	}
	if err := json.NewDecoder(os.Stdin).Decode(&request); err != nil {
		return err
	}
	m, err := engine.Open(ctx, args[0], job.Settings{})
	if err != nil {
		return err
	}
	defer m.Close()
	options := engine.BackwardOptions{Labels: [][]int32{request.Labels}, Fast: request.Fast}
	results, err := m.Native().Backward(ctx, [][]int32{request.Tokens}, options)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(results[0])
}
