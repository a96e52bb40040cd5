package gguf

import (
	"math"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestMetadataKeepsOrderAndClonesApart(t *testing.T) {
	var meta Metadata
	for _, key := range []string{"c", "a", "b", "c"} {
		meta.Set(key, key)
	}
	clone := meta.Clone()
	clone.Delete("a")
	clone.Set("a", true)
	a, _ := meta.String("a")
	if a != "a" || !slices.Equal(meta.Keys(), []string{"c", "a", "b"}) ||
		!slices.Equal(clone.Keys(), []string{"c", "b", "a"}) {
		t.Errorf("the original has %q and a = %q, the clone %q", meta.Keys(), a, clone.Keys())
	}
}

func TestIntegersConvertOnlyIfTheyFit(t *testing.T) {
	var meta Metadata
	meta.Set("small", int8(-3))
	meta.Set("large", uint64(math.MaxUint64))
	meta.Set("list", []uint32{1, math.MaxInt32})
	meta.Set("long list", []uint32{1, math.MaxInt32 + 1})
	if n, ok := meta.Float("small"); n != -3 || !ok {
		t.Errorf("small = %v, %t", n, ok)
	}
	if n, ok := meta.Int("large"); ok {
		t.Errorf("large = %v", n)
	}
	if list, _ := meta.Ints("list"); !slices.Equal(list, []int32{1, math.MaxInt32}) {
		t.Errorf("list = %v", list)
	}
	if list, ok := meta.Ints("long list"); ok {
		t.Errorf("long list = %v", list)
	}
}

func TestParseType(t *testing.T) {
	for name, want := range map[string]Type{"f32": 0, "q4_k": 12, " Bf16": 30, "IQ4_xs": 23} {
		if got, err := ParseType(name); got != want || err != nil {
			t.Errorf("%q is %v (%v), want %v", name, got, err, want)
		}
	}
	for _, name := range []string{"", "Q4_K_M"} {
		_, err := ParseType(name)
		testenv.WantError(t, err, "not a tensor type")
	}
}
