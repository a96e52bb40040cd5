// Package gputest compares all work on a GPU with the CPU's. Under "go test" the GPU is the stand-in
// of ../rig. "make gpu-check" builds the same tests for real GPUs, and those also measure speed.
package gputest

// target is "card" in that build.
var target = "rig"
