package main

import (
	"fmt"
	"runtime"

	"github.com/zenlm/zq/internal/base/version"
	"github.com/zenlm/zq/internal/compute/simd"
)

type versionCommand struct{}

type versionResult struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
	Kernels  string `json:"kernels"`
}

func (*versionCommand) Run(in *invocation) error {
	platform := runtime.GOOS + "/" + runtime.GOARCH
	v := versionResult{version.String(), runtime.Version(), platform, simd.Current().String()}
	return in.report(v, func() string {
		return fmt.Sprintf("zq %s (%s, %s, %s kernels)\n", v.Version, v.Go, v.Platform, v.Kernels)
	})
}
