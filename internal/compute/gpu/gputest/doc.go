// Package gputest compares all work on a GPU with the CPU's. Under "go test" the card is the stand-in
// of ../rig. "make gpu-check" builds the same tests for real cards, and those also measure speed.
package gputest

// target is "card" in that build.
var target = "rig"
