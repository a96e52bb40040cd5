// Command probe shows the conformance tests what the zq command does not print:
// logits and raw blocks. Numbers on standard input and output are little-endian
// and 32 bits wide.
//
//	probe levels                       the kernel levels of this processor, in words
//	probe sweep MODEL LEVEL            token ids -> logits of every position
//	probe session MODEL LEVEL PROMPT   token ids -> logits after the first PROMPT, then after each other
//	probe see MODEL IMAGE...           a question -> its prompt's length and ids, and its last logits, twice
//	probe pixels IMAGE                 the planes of red, green and blue, in bytes
//	probe decode TYPE                  blocks -> floats
//	probe encode TYPE                  floats of one row -> blocks
//	probe chat                         a line of JSON for each template and its cases -> a line of results
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/kernels"
)

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "probe:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	is := func(command string, operands int) bool { return len(args) == 1+operands && args[0] == command }
	switch {
	case is("levels", 0):
		for _, level := range simd.Levels() {
			fmt.Println(level)
		}
		return nil
	case is("sweep", 2):
		return withModel(ctx, args[1], args[2], func(m *engine.Model, tokens []int32) error {
			return sweep(ctx, m, tokens)
		})
	case is("session", 3):
		prompt, err := strconv.Atoi(args[3])
		if err != nil {
			return err
		}
		return withModel(ctx, args[1], args[2], func(m *engine.Model, tokens []int32) error {
			return session(ctx, m, tokens, prompt)
		})
	case len(args) > 2 && args[0] == "see":
		return see(ctx, args[1], args[2:])
	case is("pixels", 1):
		return pixels(args[1])
	case is("chat", 0):
		return chats()
	case is("decode", 1):
		return decodeBlocks(args[1])
	case is("encode", 1):
		return encode(args[1])
	}
	return errors.New(`unknown command: "go doc ./conformance/probe" lists them`)
}

func withModel(ctx context.Context, path, levelName string, use func(*engine.Model, []int32) error) error {
	level, err := simd.ParseLevel(levelName)
	if err != nil {
		return err
	}
	simd.Use(level)
	tokens, err := read[int32]()
	if err != nil {
		return err
	}
	m, err := engine.Open(ctx, path, job.Settings{})
	if err != nil {
		return err
	}
	defer m.Close()
	return use(m, tokens)
}

func sweep(ctx context.Context, m *engine.Model, tokens []int32) error {
	states, err := m.Sweep(ctx, [][]int32{tokens}, engine.SweepOptions{})
	if err != nil {
		return err
	}
	logits := make([]float32, len(tokens)*m.Spec.Vocabulary)
	if err := m.Logits(states[0], logits); err != nil {
		return err
	}
	return write(logits)
}

func session(ctx context.Context, m *engine.Model, tokens []int32, prompt int) error {
	s, err := m.NewSession(ctx)
	if err != nil {
		return err
	}
	for length := prompt; length <= len(tokens); length++ {
		logits, err := s.Next(ctx, tokens[:length])
		if err != nil {
			return err
		}
		if err := write(logits); err != nil {
			return err
		}
	}
	return nil
}

func decodeBlocks(typeName string) error {
	t, err := gguf.ParseType(typeName)
	if err != nil {
		return err
	}
	data, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	values, err := kernels.Decode(t, data)
	if err != nil {
		return err
	}
	return write(values)
}

func encode(typeName string) error {
	t, err := gguf.ParseType(typeName)
	if err != nil {
		return err
	}
	values, err := read[float32]()
	if err != nil {
		return err
	}
	data, err := kernels.Encode(t, values, len(values), nil)
	if err != nil {
		return err
	}
	return write(data)
}

func read[T int32 | float32]() ([]T, error) {
	data, err := io.ReadAll(os.Stdin)
	if err != nil {
		return nil, err
	}
	values := make([]T, len(data)/4)
	_, err = binary.Decode(data, binary.LittleEndian, values)
	return values, err
}

func write(values any) error { return binary.Write(os.Stdout, binary.LittleEndian, values) }
