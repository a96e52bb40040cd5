package main

import "github.com/zenlm/zq/job"

// keyFlags are for every command that writes a model.
//
//nolint:lll // a struct tag cannot be wrapped
type keyFlags struct {
	Metadata    string   `placeholder:"FILE" help:"JSON object of keys to set, as llama.cpp's converter takes it."`
	Set         []string `sep:"none" placeholder:"KEY[:TYPE]=VALUE" help:"Set a key. May be repeated."`
	OverrideKV  []string `name:"override-kv" sep:"none" placeholder:"KEY=TYPE:VALUE" help:"llama.cpp's spelling of --set, with a TYPE of int, float, bool or str."`
	QuantizedBy string   `placeholder:"NAME" help:"Your name, for general.quantized_by."`
}

func (f keyFlags) keys() job.Keys {
	keys := job.Keys{File: f.Metadata, Set: f.Set, Overrides: f.OverrideKV}
	if f.QuantizedBy != "" {
		keys.Set = append([]string{"general.quantized_by:string=" + f.QuantizedBy}, keys.Set...)
	}
	return keys
}
