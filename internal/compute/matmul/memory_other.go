//go:build !linux

package matmul

func adviseHugePages([]byte) {}
