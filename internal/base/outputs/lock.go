package outputs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/zenlm/zq/job"
)

// ErrBusy is returned for a lock that another run holds.
var ErrBusy = errors.New("another run of zq is using it")

// Lock takes the lock that a file stands for, or returns ErrBusy. Any number of runs may share
// it, if all say so. It lasts until it is closed or the process ends.
func Lock(path string, shared bool, progress job.Progress) (*flock.Flock, error) {
	lock := flock.New(path, flock.SetPermissions(0o666))
	try := lock.TryLock
	if shared {
		try = lock.TryRLock
	}
	held, err := try()
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		progress.Warnf("the file system of %s has no locks, so start only one run at a time", path)
	case err != nil:
		return nil, fmt.Errorf("cannot lock %s: %w", path, err)
	case !held:
		return nil, ErrBusy
	}
	return lock, nil
}

// Await waits for its turn to change a file in place. It locks a file beside that one, which release removes.
func Await(ctx context.Context, path string, progress job.Progress) (release func(), err error) {
	name := path + ".zq-lock"
	note := sync.OnceFunc(func() { progress.Notef("waiting for another run of zq to finish with %s", path) })
	for ctx.Err() == nil {
		lock, err := Lock(name, false, progress)
		switch {
		case errors.Is(err, ErrBusy):
			note()
			time.Sleep(20 * time.Millisecond)
		case err != nil:
			return nil, err
		case lock.Locked() && !stillNamed(lock): // its last holder removed it after we opened it
			_ = lock.Close()
		default:
			return func() {
				_ = os.Remove(name) // what stays is only litter
				_ = lock.Close()
			}, nil
		}
	}
	return nil, ctx.Err()
}

func stillNamed(lock *flock.Flock) bool {
	held, heldErr := lock.Stat()
	named, namedErr := os.Stat(lock.Path())
	return heldErr == nil && namedErr == nil && os.SameFile(held, named)
}
