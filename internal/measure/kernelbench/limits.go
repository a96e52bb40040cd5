package kernelbench

// Limits is the best that a device did in loops that only read memory, or only
// multiply and add in registers. The last two are 0 for the plain Go kernels.
type Limits struct {
	Memory  float64 `json:"memory_bytes_per_second"`
	Integer float64 `json:"integer_operations_per_second"`
	Float   float64 `json:"float_operations_per_second"`
}

// place gives a row its share of the nearest limit.
func (l Limits) place(row *Row, float bool) {
	row.Limit, row.Share = "memory", row.BytesPerSecond/l.Memory
	name, peak := "integer", l.Integer
	if float {
		name, peak = "float", l.Float
	}
	if peak > 0 && row.OperationsPerSecond/peak > row.Share {
		row.Limit, row.Share = name, row.OperationsPerSecond/peak
	}
}
