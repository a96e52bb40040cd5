package kernelbench

import (
	"math"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/job"
)

func TestRowsCountBytesAndOperations(t *testing.T) {
	result, err := Run(t.Context(), Options{
		Settings: job.Settings{Threads: 1}, Types: []string{"q8_0", "F16"}, Shapes: []string{"64X256"},
		Tokens: []int{1, 9}, Repetitions: 1, Footprint: 1 << 16,
	})
	if err != nil || len(result.Results) != 4 {
		t.Fatalf("got %+v, %v", result, err)
	}
	for _, row := range result.Results {
		bytesPerWeight := map[string]float64{"Q8_0": 34.0 / 32, "F16": 2}[row.Type]
		got, want := row.OperationsPerSecond/row.BytesPerSecond, 2*float64(row.Tokens)/bytesPerWeight
		if math.Abs(got-want) > 1e-9 || !(row.Share > 0) {
			t.Errorf("%+v has %g operations a byte, want %g", row, got, want)
		}
	}
}

func TestTheNearestLimitIsNamed(t *testing.T) {
	limits := Limits{Memory: 10, Integer: 400, Float: 100}
	for _, want := range []Row{{Limit: "memory", Share: 0.5}, {Limit: "float", Share: 0.8}} {
		float := want.Limit == "float"
		row := Row{BytesPerSecond: 5, OperationsPerSecond: 80}
		limits.place(&row, float)
		if row.Limit != want.Limit || row.Share != want.Share {
			t.Errorf("got %+v, want %+v", row, want)
		}
	}
}

func TestAWrongOutputIsCaught(t *testing.T) {
	want := []float32{1, 2, 3, 4}
	if err := compare([]float32{1, 2, 1, 3, 4, 3}, want, 3, 2, 1e-4); err != nil {
		t.Error(err)
	}
	for _, wrong := range []float32{3.01, float32(math.NaN())} {
		err := compare([]float32{1, 2, 1, 3, 4, wrong}, want, 3, 2, 1e-4)
		if err == nil || !strings.Contains(err.Error(), "token 1, row 2") {
			t.Errorf("%g gave %v", wrong, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	for want, o := range map[string]Options{
		"Q4_K": {Types: []string{"Q4_K_M"}}, "rows and columns": {Shapes: []string{"4096"}},
		"multiple": {Shapes: []string{"8x100"}},
		"smaller":  {Shapes: []string{"9999999999x9999999999"}}, "--tokens": {Tokens: []int{0}},
	} {
		o.Repetitions = 1
		if _, err := Run(t.Context(), o); !usageerr.Is(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a usage error with %q", err, want)
		}
	}
}
