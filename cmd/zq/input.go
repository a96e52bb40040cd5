package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/zenlm/zq/internal/text/corpus"
)

// maxInputBytes limits a prompt, a line of a chat, and what tokenize reads.
const maxInputBytes = 256 << 20

var errLongInput = fmt.Errorf("standard input has more than %d MiB in one piece: give less", maxInputBytes>>20)

// wait runs a read that may block for ever, and gives it up on an interrupt.
func (in *invocation) wait(read func() (string, error)) (string, error) {
	var text string
	done := make(chan error, 1)
	go func() {
		var err error
		text, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return text, err
	case <-in.ctx.Done():
		return "", in.ctx.Err()
	}
}

// readAll reads standard input through corpus.Clean or corpus.Decode.
func (in *invocation) readAll(through func(io.Reader, string) io.Reader) (string, error) {
	return in.wait(func() (string, error) {
		text, err := io.ReadAll(io.LimitReader(through(in.stdin, "standard input"), maxInputBytes+1))
		if len(text) > maxInputBytes {
			return "", errLongInput
		}
		return string(text), err
	})
}

// lines returns a function that gives each line of standard input, and then io.EOF.
func (in *invocation) lines() func() (string, error) {
	scanner := bufio.NewScanner(corpus.Clean(in.stdin, "standard input"))
	scanner.Buffer(nil, maxInputBytes)
	return func() (string, error) {
		return in.wait(func() (string, error) {
			if scanner.Scan() {
				return scanner.Text(), nil
			}
			if errors.Is(scanner.Err(), bufio.ErrTooLong) {
				return "", errLongInput
			}
			return "", cmp.Or(scanner.Err(), io.EOF)
		})
	}
}
