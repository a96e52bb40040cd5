package corpus

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/zenlm/zq/internal/chat"
)

// Lines calls visit with each line of a file that is not blank, without the space around it.
func Lines(path string, visit func(line string) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it was only read
	scanner, number := bufio.NewScanner(Clean(file, path)), 1
	for scanner.Buffer(nil, MaxRowBytes); scanner.Scan(); number++ {
		if line := strings.TrimSpace(scanner.Text()); line != "" {
			if err := visit(line); err != nil {
				return fmt.Errorf("%s: line %d: %w", path, number, err)
			}
		}
	}
	if errors.Is(scanner.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("%s: line %d is longer than %d MiB", path, number, MaxRowBytes>>20)
	}
	return scanner.Err()
}

// ErrNotChats is wrapped by the error for a text with a line that is no conversation.
var ErrNotChats = errors.New(`it is not a row of JSON with "messages"`)

// Conversations returns at most limit rows (0 for all) of a file that has only those.
func Conversations(text Text, limit int) (all []chat.Request, err error) {
	if info, err := os.Stat(text.name); text.folder != "" || err == nil && !info.Mode().IsRegular() { // a pipe can be read only once
		return nil, fmt.Errorf("%s: %w", text.name, ErrNotChats)
	}
	err = Lines(text.name, func(line string) error {
		p, err := parseRow([]byte(line))
		if err != nil || p.request == nil {
			return errors.Join(ErrNotChats, err)
		}
		if limit == 0 || len(all) < limit {
			all = append(all, *p.request)
		}
		return nil
	})
	if err == nil && all == nil {
		err = fmt.Errorf("%s is empty: %w", text.name, ErrNotChats)
	}
	return all, err
}
