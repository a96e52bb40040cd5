package main

import (
	"testing"

	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestWithoutALibraryTheMessageSaysHowToGetOne(t *testing.T) {
	if llamacpp.Load("") == nil {
		t.Skip("this machine has ", llamacpp.Describe())
	}
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	for _, words := range []string{
		"run model -p x --engine llama", "run model -p x --device metal", "run model -p x --device vulkan:1",
		"run model -p x --device auto -sm tensor", "run model -p x --device cuda --cpu-moe",
		"eval model --cross-check", "bench kernels --device rocm",
	} {
		zq(t, words).exits(exitError, "brew install llama.cpp", "--llama-lib")
	}
	noDevice := shell{env: map[string]string{"ZEN_DEVICE": ""}}
	noDevice.run(t, "run model -p x --backend mlx").exits(exitError, "--llama-lib")
	zq(t, "info --devices").exits(0).prints("--llama-lib")
}

func TestEnginesAndDevicesThatDoNotGoTogetherAreRefused(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	for flags, message := range map[string]string{
		"--engine zq --device metal":                 "leave out",
		"--engine zq --device auto --cpu-moe":        "--cpu-moe",
		"--engine zq --device cuda --split-mode row": "--split-mode row",
		"--device cpu --split-mode tensor":           "none is to be used",
		"--device cuda -sm none --device-map 0,1":    "takes one GPU",
		"--split-mode diagonal":                      "layer, row",
		"--device cpu --backend mlx":                 "give one",
		"--engine vllm":                              "auto, zq",
	} {
		zq(t, "run model -p x "+flags).exits(exitUsage, message)
	}
	zq(t, "run model -p x -n 1 --device cpu --cpu-moe -sm layer").exits(0)
}
