package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/simd"
)

func (o Options) checkPeer() error {
	if o.Peer == "" {
		return nil
	}
	if _, err := exec.LookPath(o.Peer); err != nil {
		return fmt.Errorf("--peer must be a llama-bench or a zq program: %w", err)
	}
	return nil
}

// usePeer sets the timers for the kind of program that the peer is.
func (r *runner) usePeer(ctx context.Context) (err error) {
	if r.Peer == "" {
		return nil
	}
	isZq, isFile, model := isZq(ctx, r.Peer), r.model.Source.Version != 0, r.path
	if !isZq && !isFile {
		return fmt.Errorf("llama-bench reads only GGUF files, and %s is a checkpoint: make one with \"zq convert\" first", r.Model)
	}
	if isFile {
		if model, err = filepath.Abs(r.model.Source.Paths[0]); err != nil { // so that it cannot pass for a flag
			return err
		}
	}
	arguments := []string{"-m", model, "-o", "json"}
	if isZq {
		arguments = []string{"bench", "--model=" + model, "--json", "--quiet"}
		if level := simd.Current(); level != slices.Max(simd.Levels()) {
			arguments = append(arguments, "--kernels", level.String())
		}
		if r.TokenizerPre != "" {
			arguments = append(arguments, "--tokenizer-pre="+r.TokenizerPre)
		}
	}
	if isZq && r.Self != "" {
		r.ours = func(ctx context.Context, row *Row) (int64, error) {
			got, err := runTest(ctx, r.Self, arguments, nil, row)
			row.Memory = got.Memory
			return got.MeanNanoseconds, err
		}
	}
	r.theirs = func(ctx context.Context, row *Row) (int64, error) {
		got, err := runTest(ctx, r.Peer, arguments, r.PeerArguments, row)
		return got.MeanNanoseconds, err
	}
	for i := range r.rows {
		r.rows[i].Peer = &Speed{}
	}
	return nil
}

// command returns one that sees none of zq's settings, which could make it a gate with a peer of its own.
func command(ctx context.Context, program string, arguments ...string) *exec.Cmd {
	c := exec.CommandContext(ctx, program, arguments...)
	c.Env = slices.DeleteFunc(c.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "ZQ_") || strings.HasPrefix(entry, "ZEN_") })
	c.WaitDelay = time.Second // the child of a killed wrapper script keeps the pipes open
	return c
}

// isZq asks a program for its version, which llama-bench refuses as an unknown argument.
func isZq(ctx context.Context, program string) bool {
	var version struct{ Kernels string }
	output, err := command(ctx, program, "version", "--json").Output()
	return err == nil && json.Unmarshal(output, &version) == nil && version.Kernels != ""
}

// runTest has a program, which warms itself up, time one repetition of a test.
func runTest(ctx context.Context, program string, first, last []string, row *Row) (Row, error) {
	test := []string{"-p", strconv.Itoa(row.Prompt), "-n", strconv.Itoa(row.Decode), "-t", strconv.Itoa(row.Threads), "-r", "1"}
	if row.Depth > 0 {
		test = append(test, "-d", strconv.Itoa(row.Depth))
	}
	output, err := command(ctx, program, slices.Concat(first, test, last)...).Output()
	if ctx.Err() != nil {
		return Row{}, ctx.Err()
	}
	if failure, ok := errors.AsType[*exec.ExitError](err); ok {
		said := bytes.TrimSpace(failure.Stderr)
		return Row{}, fmt.Errorf("%s failed (%w), saying %q", program, err, said[max(0, len(said)-400):])
	}
	if err != nil {
		return Row{}, fmt.Errorf("cannot run %s: %w", program, err)
	}
	var rows []Row
	err = json.Unmarshal(output, &rows)
	if err != nil || len(rows) != 1 || rows[0].Prompt != row.Prompt || rows[0].Decode != row.Decode || rows[0].Depth != row.Depth ||
		len(rows[0].Nanoseconds) != 1 || rows[0].Nanoseconds[0] <= 0 {
		return Row{}, fmt.Errorf("%s did not print the JSON of one llama-bench test, but %q: check --peer and --peer-arg", program, output[:min(len(output), 200)])
	}
	rows[0].MeanNanoseconds = rows[0].Nanoseconds[0]
	return rows[0], nil
}
