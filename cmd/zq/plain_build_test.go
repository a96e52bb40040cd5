//go:build !llama

package main

import (
	"testing"

	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestThePlainBuildSaysHowToGetLlama(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	for _, words := range []string{
		"run model -p x --engine llama", "run model -p x --device metal",
		"eval model --cross-check", "bench kernels --device metal",
	} {
		zq(t, words).exits(exitError, "make zq-llama")
	}
	noDevice := shell{env: map[string]string{"ZEN_DEVICE": ""}}
	noDevice.run(t, "run model -p x --backend mlx").exits(exitError, "make zq-llama")
	zq(t, "run model -p x --engine zq --device metal").exits(exitUsage, "leave out")
	zq(t, "run model -p x --device cpu --backend mlx").exits(exitUsage, "--backend mlx", "give one")
	zq(t, "run model -p x --engine vllm").exits(exitUsage, "auto, zq")
}
