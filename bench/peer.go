package bench

import (
	"bytes"
	"cmp"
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

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/simd"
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

// dialect is the kind of program that a peer is.
type dialect int

const (
	llamaBench dialect = iota
	ikBench            // the llama-bench of ik_llama.cpp, which spells a depth as -gp
	zqBench
)

// usePeer sets the timers for the kind of program that the peer is.
func (r *runner) usePeer(ctx context.Context) error {
	if r.Peer == "" {
		return nil
	}
	kind, src := dialectOf(ctx, r.Peer), r.here.model.Source
	if kind != zqBench && src.Version == 0 {
		return fmt.Errorf("llama-bench reads only GGUF files, and %s is a checkpoint: "+
			"make one with \"zq convert\" first", r.Model)
	}
	for i := range r.rows {
		row := &r.rows[i]
		if kind != zqBench && row.Streams > 1 || kind == ikBench && row.Prompt > 0 && row.Depth > 0 {
			return usageerr.Errorf("%s cannot time several streams, "+
				"nor can that of ik_llama.cpp time a prompt at a depth: "+
				"run those tests without --peer", r.Peer)
		}
		row.Peer = &Speed{}
		if src.Version != 0 {
			if r.Shape == "" { // it may be named by a hub id
				row.path = src.Paths[0]
			}
			var err error
			row.path, err = filepath.Abs(row.path) // so that it cannot pass for a flag
			if err != nil {
				return err
			}
		}
	}
	if kind == zqBench && r.Self != "" {
		r.ours = func(ctx context.Context, row *Row) (int64, error) {
			got, err := runTest(ctx, r.Self, kind, r.arguments(kind, row), row)
			row.Memory = got.Memory
			return got.MeanNanoseconds, err
		}
	}
	r.theirs = func(ctx context.Context, row *Row) (int64, error) {
		got, err := runTest(ctx, r.Peer, kind, append(r.arguments(kind, row), r.PeerArguments...), row)
		return got.MeanNanoseconds, err
	}
	return nil
}

// arguments asks for one repetition of a test. It names only what is not the default,
// so that an older program understands it.
func (r *runner) arguments(kind dialect, row *Row) []string {
	all := []string{"-m", row.path, "-o", "json"}
	if kind == zqBench {
		all = []string{"bench", "--model=" + row.path, "--json", "--quiet"}
	}
	add := func(needed bool, more ...string) {
		if needed {
			all = append(all, more...)
		}
	}
	itoa, afterPrompt := strconv.Itoa, kind == ikBench && row.Depth > 0
	add(!afterPrompt, "-p", itoa(row.Prompt), "-n", itoa(row.Decode))
	add(afterPrompt, "-p", "0", "-n", "0", "-gp", itoa(row.Depth)+","+itoa(row.Decode))
	add(true, "-t", itoa(row.Threads), "-r", "1")
	add(row.Depth > 0 && !afterPrompt, "-d", itoa(row.Depth))
	add(row.Streams > 1, "--streams", itoa(row.Streams))
	add(!row.usualCache && kind != zqBench, "-ctk", row.KeyType, "-ctv", row.ValueType)
	add(!row.usualCache && kind == zqBench, "--kv-type", row.KeyType)
	add(kind == zqBench && simd.Current() != slices.Max(simd.Levels()), "--kernels", simd.Current().String())
	add(kind == zqBench, gpu.Flags(r.Settings)...)
	add(kind == zqBench && !strings.EqualFold(cmp.Or(r.Repack, "auto"), "auto"), "--repack="+r.Repack)
	add(kind == zqBench && r.TokenizerPre != "", "--tokenizer-pre="+r.TokenizerPre)
	return all
}

// command returns one that sees none of zq's settings, which could make it a gate with a peer of its own.
func command(ctx context.Context, program string, arguments ...string) *exec.Cmd {
	c := exec.CommandContext(ctx, program, arguments...)
	c.Env = slices.DeleteFunc(c.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "ZQ_") || strings.HasPrefix(entry, "ZEN_")
	})
	c.WaitDelay = time.Second // the child of a killed wrapper script keeps the pipes open
	return c
}

// dialectOf asks a program for its version, which llama-bench answers with its usage.
func dialectOf(ctx context.Context, program string) dialect {
	var version struct{ Kernels string }
	output, err := command(ctx, program, "version", "--json").Output()
	switch {
	case err == nil && json.Unmarshal(output, &version) == nil && version.Kernels != "":
		return zqBench
	case bytes.Contains(output, []byte(" -gp ")) && !bytes.Contains(output, []byte("--n-depth")):
		return ikBench
	}
	return llamaBench
}

// runTest has a program, which warms itself up, time one repetition of a test.
func runTest(ctx context.Context, program string, kind dialect, arguments []string, row *Row) (Row, error) {
	output, err := command(ctx, program, arguments...).Output()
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
	// ik_llama.cpp prints lines of its own before the list.
	err = json.Unmarshal(output[bytes.Index(output, []byte("\n[\n"))+1:], &rows)
	if len(rows) == 1 && kind == ikBench && row.Depth > 0 {
		rows[0].Prompt, rows[0].Depth = 0, rows[0].Prompt
	}
	if err != nil || len(rows) != 1 ||
		rows[0].Prompt != row.Prompt || rows[0].Decode != row.Decode || rows[0].Depth != row.Depth ||
		len(rows[0].Nanoseconds) != 1 || rows[0].Nanoseconds[0] <= 0 {
		return Row{}, fmt.Errorf("%s did not print the JSON of one llama-bench test, but %q: "+
			"check --peer and --peer-arg",
			program, output[:min(len(output), 200)])
	}
	rows[0].MeanNanoseconds = rows[0].Nanoseconds[0]
	return rows[0], nil
}
