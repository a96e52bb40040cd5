// Package softtest makes images for tests, without a tower.
package softtest

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"runtime"
	"testing"

	"github.com/zenlm/zq/internal/model/softtoken"
)

// Image returns the soft tokens of an image that no other equals, which stay valid until the test ends.
func Image(t testing.TB, grid softtoken.Grid, together bool, rows func(context.Context) ([]float32, error)) []int32 {
	image := softtoken.New(softtoken.Source{
		Digest: sha256.Sum256([]byte(rand.Text())), Tiles: []softtoken.Grid{grid}, Together: together, Compute: rows,
	})
	t.Cleanup(func() { runtime.KeepAlive(image) })
	return image.Runs[0].IDs
}
