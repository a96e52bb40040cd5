package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"
)

func (o Options) checkPeer() error {
	if o.Peer == "" {
		return nil
	}
	if _, err := exec.LookPath(o.Peer); err != nil {
		return fmt.Errorf("--peer must be a llama-bench program: %w", err)
	}
	return nil
}

// runPeer times one repetition of a test in llama-bench, which warms itself up.
func (r *runner) runPeer(ctx context.Context, row *Row) (nanoseconds int64, err error) {
	path, err := filepath.Abs(r.model.Source.Paths[0]) // so that it cannot pass for a flag
	if err != nil {
		return 0, err
	}
	arguments := []string{
		"-m", path, "-p", strconv.Itoa(row.Prompt), "-n", strconv.Itoa(row.Decode),
		"-t", strconv.Itoa(row.Threads), "-r", "1", "-o", "json",
	}
	if row.Depth > 0 {
		arguments = append(arguments, "-d", strconv.Itoa(row.Depth))
	}
	command := exec.CommandContext(ctx, r.Peer, append(arguments, r.PeerArguments...)...)
	command.WaitDelay = time.Second // the child of a killed wrapper script keeps the pipes open
	output, err := command.Output()
	if ctx.Err() != nil {
		return 0, ctx.Err()
	}
	if failure, ok := errors.AsType[*exec.ExitError](err); ok {
		said := bytes.TrimSpace(failure.Stderr)
		return 0, fmt.Errorf("the peer %s failed (%w), saying %q", r.Peer, err, said[max(0, len(said)-400):])
	}
	if err != nil {
		return 0, fmt.Errorf("cannot run the peer %s: %w", r.Peer, err)
	}
	var rows []Row
	err = json.Unmarshal(output, &rows)
	if err != nil || len(rows) != 1 || rows[0].Prompt != row.Prompt || rows[0].Decode != row.Decode || rows[0].Depth != row.Depth ||
		len(rows[0].Nanoseconds) != 1 || rows[0].Nanoseconds[0] <= 0 {
		return 0, fmt.Errorf("the peer %s did not print the JSON of one llama-bench test, but %q: check --peer and --peer-arg", r.Peer, output[:min(len(output), 200)])
	}
	return rows[0].Nanoseconds[0], nil
}
