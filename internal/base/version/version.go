// Package version tells which release of zq this is.
package version

import (
	"cmp"
	"runtime/debug"
)

// String returns the module's version, as the Go tools recorded it.
func String() string {
	build, ok := debug.ReadBuildInfo()
	if !ok {
		build = &debug.BuildInfo{}
	}
	for _, module := range build.Deps { // zq may be a library here
		if module.Path == "github.com/zenlm/zq" {
			return module.Version
		}
	}
	return cmp.Or(build.Main.Version, "(devel)")
}
