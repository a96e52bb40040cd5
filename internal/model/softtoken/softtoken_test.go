package softtoken

import (
	"context"
	"errors"
	"io/fs"
	"runtime"
	"slices"
	"testing"
)

func source(name byte, rows []float32, err error) Source {
	return Source{
		Digest: [32]byte{name}, Tiles: []Grid{{2, 3}}, Together: true, Tower: err,
		Compute: func(context.Context) ([]float32, error) { return rows, err },
	}
}

func TestAnImageTakesThePositionsOfItsLongerSide(t *testing.T) {
	image := New(source(1, nil, nil))
	tokens := slices.Concat([]int32{7, 7}, image.Runs[0].IDs, []int32{7}, image.Runs[0].IDs[:2])
	want := [][3]int{
		{0, 0, 0}, {1, 1, 1}, {2, 2, 2}, {2, 2, 3}, {2, 2, 4}, {2, 3, 2}, {2, 3, 3}, {2, 3, 4},
		{5, 5, 5}, {6, 6, 6}, {6, 6, 7},
	}
	for cut := range tokens {
		layout, _ := LayoutOf(tokens)
		layout, err := layout.Extend(cut, tokens[cut:])
		for index := range tokens {
			if got := layout.Place(index); err != nil || got != want[index] {
				t.Fatalf("from %d on, token %d is at %v: %v", cut, index, got, err)
			}
		}
		if before, after := layout.Cut(0, 5), layout.Cut(3, 5); before != 2 || after != 8 {
			t.Fatalf("passes into the image end at %d and %d", before, after)
		}
	}
	if _, err := LayoutOf(tokens[3:]); !errors.Is(err, ErrUnknown) {
		t.Errorf("the rest of an image gives %v", err)
	}
	runtime.KeepAlive(image)
}

func TestAnImageIsForgottenOnceNothingHoldsIt(t *testing.T) {
	ids := New(source(2, nil, nil)).Runs[0].IDs
	runtime.GC()
	if _, err := Find(ids); !errors.Is(err, ErrUnknown) {
		t.Errorf("it is still found: %v", err)
	}
	if again := New(source(2, nil, nil)).Runs[0].IDs; !slices.Equal(again, ids) {
		t.Errorf("its ids were %v, and are now %v", ids, again)
	}
}

func TestAnImageOutlivesOneOfItsTowers(t *testing.T) {
	image := New(source(3, make([]float32, 12), nil))
	if New(source(3, nil, fs.ErrClosed)) != image {
		t.Fatal("the same digest gives another image")
	}
	if rows, err := image.Runs[0].Values(t.Context()); len(rows) != 12 || err != nil {
		t.Errorf("it has %d values: %v", len(rows), err)
	}
}
