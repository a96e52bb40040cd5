//go:build !linux

package matrix

func adviseHugePages([]byte) {}
