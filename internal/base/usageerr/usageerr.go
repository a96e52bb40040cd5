// Package usageerr marks errors that lie in the options themselves, whatever the files hold, so that
// the command can exit with 2.
package usageerr

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

type mistake struct{ error }

func (m mistake) Unwrap() error { return m.error }

// Errorf is fmt.Errorf for a mistake in the options.
func Errorf(format string, args ...any) error { return mistake{fmt.Errorf(format, args...)} }

// Mark makes err such a mistake, unless it is nil.
func Mark(err error) error {
	if err == nil {
		return nil
	}
	return mistake{err}
}

// Is reports whether err is a mistake in the options.
func Is(err error) bool { return errors.As(err, &mistake{}) }

// Choice returns value in lower case if it is one of choices, and the first of them for "".
func Choice(flag, value string, choices ...string) (string, error) {
	if value == "" {
		return choices[0], nil
	}
	if lower := strings.ToLower(value); slices.Contains(choices, lower) {
		return lower, nil
	}
	return "", Errorf("%s %q is not known to this release: use one of %s", flag, value, strings.Join(choices, ", "))
}

// NotNegative refuses a negative count.
func NotNegative(flag string, values ...int) error {
	for _, v := range values {
		if v < 0 {
			return Errorf("%s is %d, but cannot be negative", flag, v)
		}
	}
	return nil
}
