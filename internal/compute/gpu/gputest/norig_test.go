//go:build !(linux && amd64) || nocuda

package gputest

import (
	"errors"
	"fmt"
)

func loadRig() error {
	return fmt.Errorf("%w: the stand-in driver is for linux/amd64, without the nocuda tag", errors.ErrUnsupported)
}
