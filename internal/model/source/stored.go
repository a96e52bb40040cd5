package source

import (
	"context"
	"reflect"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// Stored returns the GGUF file, or its first shard, that computes just what the model does, or "" if there is none.
func (m *Model) Stored() string {
	if m.Format != "gguf" || m.changed {
		return ""
	}
	file, err := gguf.Open(m.Paths[0])
	if err != nil {
		return ""
	}
	defer func() { _ = file.Close() }() // it was only read
	architecture, _ := m.Meta.String("general.architecture")
	for _, key := range slices.Concat(m.Meta.Keys(), file.Metadata().Keys()) {
		own, _ := m.Meta.Get(key)
		stored, _ := file.Metadata().Get(key)
		if strings.HasPrefix(key, architecture+".") && !reflect.DeepEqual(own, stored) {
			return ""
		}
	}
	return m.Paths[0]
}

// Store writes the model as it is, for a program that reads only GGUF files.
func (m *Model) Store(ctx context.Context, path string) error {
	file, err := gguf.Create(path, m.Meta, m.Infos())
	if err != nil {
		return err
	}
	defer file.Abort()
	var scratch []byte
	for _, t := range m.Tensors {
		const rows = 256
		for first := 0; first < t.Rows(); first += rows {
			data, err := t.Read(first, min(rows, t.Rows()-first), &scratch)
			if err == nil {
				err = ctx.Err()
			}
			if err == nil {
				_, err = file.Write(data)
			}
			if err != nil {
				return err
			}
		}
	}
	return file.Commit()
}
