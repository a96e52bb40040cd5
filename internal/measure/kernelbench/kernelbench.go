// Package kernelbench times matrix products, and sets each beside the limit of the
// machine that holds it back.
package kernelbench

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/job"
)

// maxFloats bounds a matrix, and a batch's inputs and outputs.
const maxFloats = 1 << 30

// Options says what to time: each type at each shape and batch size.
type Options struct {
	job.Settings
	Types       []string // nil means all
	Shapes      []string // such as "4096x4096", rows first
	Tokens      []int
	Repetitions int
	// Footprint is how many bytes to go through, so that none is still in a cache when
	// its turn comes again; 0 works that out.
	Footprint int
}

// Result is the limits, and a row for each product.
type Result struct {
	Kernels string `json:"kernels"`
	Threads int    `json:"n_threads"`
	Limits  Limits `json:"limits"`
	Results []Row  `json:"results"`
}

// Row is one product's best repetition.
type Row struct {
	Device  string `json:"device"`
	Type    string `json:"type"`
	Rows    int    `json:"rows"`
	Columns int    `json:"columns"`
	Tokens  int    `json:"tokens"`
	// BytesPerSecond counts the weights as they lie in memory.
	BytesPerSecond      float64 `json:"bytes_per_second"`
	OperationsPerSecond float64 `json:"operations_per_second"`
	// Limit is "memory", "integer" or "float": the one that it comes nearest to.
	Limit string  `json:"limit"`
	Share float64 `json:"share"`
}

// Run checks and times the products.
func Run(ctx context.Context, o Options) (Result, error) {
	types, shapes, err := o.settle()
	if err != nil {
		return Result{}, err
	}
	pool := parallel.NewPool(o.Threads)
	defer pool.Close()
	b := &bench{Options: o, pool: pool, multiplier: matmul.NewMultiplier(pool), random: rand.New(rand.NewPCG(1, 1))}
	d, err := b.open()
	if err != nil {
		return Result{}, err
	}
	defer d.Close()
	result := Result{Threads: pool.Threads()}
	_, result.Kernels = d.names()
	for i := range len(types) * len(shapes) {
		o.Progress.Steps("measuring", int64(i), int64(len(types)*len(shapes)))
		// Between the products, so that a busy spell does not set the limits too low.
		if err := d.raise(&result.Limits); err != nil {
			return Result{}, err
		}
		rows, err := d.measure(ctx, types[i/len(shapes)], shapes[i%len(shapes)])
		if err != nil {
			return Result{}, err
		}
		result.Results = append(result.Results, rows...)
	}
	err = d.raise(&result.Limits)
	for i, row := range result.Results {
		t, _ := gguf.ParseType(row.Type) // it was printed from one
		result.Limits.place(&result.Results[i], quantblock.IsFloat(t))
	}
	return result, err
}

// open chooses the device.
func (b *bench) open() (device, error) {
	route, err := engine.RouteOf(b.Settings)
	if route.Engine == engine.Llama {
		b.Footprint = cmp.Or(b.Footprint, footprint())
		if route.GPUs == nil {
			return ggml{b, nil}, err
		}
		return ggml{b, &route.GPUs[0]}, err
	}
	gpus, gpuErr := engine.GPUs(b.Settings)
	err = cmp.Or(err, gpuErr)
	if err != nil {
		return nil, err
	}
	if gpus == nil {
		b.Footprint = cmp.Or(b.Footprint, footprint())
		return own{b, &processor{b.pool, b.multiplier, newMemory(b.Footprint)}}, nil
	}
	q, err := gpu.Open(gpus[0].GPU)
	b.Footprint = cmp.Or(b.Footprint, gpuFootprint)
	return own{b, &gpuPlace{Queue: q, footprint: b.Footprint}}, err
}

type size struct{ rows, columns int }

func (o *Options) settle() (types []gguf.Type, shapes []size, err error) {
	if len(o.Tokens) == 0 {
		o.Tokens = []int{1, 8, 512}
	}
	if slices.Min(o.Tokens) < 1 || o.Repetitions < 1 {
		return nil, nil, usageerr.Errorf("--tokens and -r must be 1 or more")
	}
	for _, name := range o.Types {
		t, err := gguf.ParseType(strings.TrimSpace(name))
		err = cmp.Or(err, quantblock.Supported(t))
		if err != nil {
			return nil, nil, usageerr.Errorf("--type takes tensor types, such as Q4_K: %w", err)
		}
		types = append(types, t)
	}
	if types == nil {
		types = []gguf.Type{gguf.F32, gguf.F16, gguf.BF16}
		for _, f := range quantblock.Readable() {
			types = append(types, f.Type)
		}
	}
	if len(o.Shapes) == 0 {
		o.Shapes = []string{"4096x4096"}
	}
	for _, text := range o.Shapes {
		s, err := parseSize(text, types, slices.Max(o.Tokens))
		if err != nil {
			return nil, nil, usageerr.Errorf("--matrix %s: %w", text, err)
		}
		shapes = append(shapes, s)
	}
	return types, shapes, nil
}

func parseSize(text string, types []gguf.Type, tokens int) (size, error) {
	before, after, _ := strings.Cut(strings.ToLower(strings.TrimSpace(text)), "x")
	rows, rowsErr := strconv.Atoi(before)
	columns, columnsErr := strconv.Atoi(after)
	if rowsErr != nil || columnsErr != nil || rows < 1 || columns < 1 {
		return size{}, fmt.Errorf("write rows and columns, such as 4096x14336")
	}
	if rows > maxFloats/columns || tokens > maxFloats/max(rows, columns) {
		return size{}, fmt.Errorf("the matrix or its batch has more than %d values: use a smaller one", maxFloats)
	}
	for _, t := range types {
		if columns%t.BlockSize() != 0 {
			return size{}, fmt.Errorf("the columns are no multiple of the %d in a block of %s: change them, or --type",
				t.BlockSize(), t)
		}
	}
	return size{rows, columns}, nil
}

// compare checks a product of weights that repeat some rows against the reference's product of those.
func compare(got, want []float32, rows, distinct int, share float64) error {
	tolerance := share * float64(simd.Magnitude(want))
	for i, v := range got {
		if reference := want[i/rows*distinct+i%rows%distinct]; !(math.Abs(float64(v-reference)) <= tolerance) {
			return fmt.Errorf("token %d, row %d is %g, but the plain Go kernel gives %g", i/rows, i%rows, v, reference)
		}
	}
	return nil
}
