//go:build !linux && !darwin

package atomicfile

import "errors"

func exchange(string, string) error { return errors.ErrUnsupported }

// link makes no mirror where that could not be used.
func link(string, string) error { return errors.ErrUnsupported }

func hasOtherName(string) bool { return false }
