package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/zenlm/zq/internal/simd"
)

type versionCommand struct{}

type versionResult struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
	Kernels  string `json:"kernels"`
}

func (*versionCommand) Run(in *invocation) error {
	v := versionResult{"(devel)", runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH, simd.Current().String()}
	if build, ok := debug.ReadBuildInfo(); ok {
		v.Version = cmp.Or(build.Main.Version, v.Version)
	}
	return in.report(v, func() string {
		return fmt.Sprintf("zq %s (%s, %s, %s kernels)\n", v.Version, v.Go, v.Platform, v.Kernels)
	})
}
