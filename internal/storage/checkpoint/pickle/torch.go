package pickle

const maxDimensions = 16

// Storage is the values that some tensors share.
type Storage struct {
	Key string
	// DType is spelled as in safetensors. An untyped storage is U8.
	DType string
	Size  int64 // in values
}

// Tensor is a view of a storage. Its numbers count values of DType, and are not negative.
type Tensor struct {
	Storage        *Storage
	DType          string
	Offset         int64
	Shape, Strides []int64
}

// function and dtype are what the allowed names stand for.
type (
	function int
	dtype    string
)

const (
	makeDict function = iota
	makeSize
	makeTensor
	makeTypedTensor
	makeParameter
	makeSubclass
	tensorClass
)

var allowed = map[string]any{
	"collections.OrderedDict": makeDict, "torch.Size": makeSize, "torch.Tensor": tensorClass,
	"torch._utils._rebuild_tensor": makeTensor, "torch._utils._rebuild_tensor_v2": makeTensor,
	"torch._utils._rebuild_tensor_v3": makeTypedTensor,
	"torch._utils._rebuild_parameter": makeParameter, "torch._utils._rebuild_parameter_with_state": makeParameter,
	"torch._tensor._rebuild_from_type_v2": makeSubclass,

	"torch.DoubleStorage": dtype("F64"), "torch.FloatStorage": dtype("F32"),
	"torch.HalfStorage": dtype("F16"), "torch.BFloat16Storage": dtype("BF16"),
	"torch.LongStorage": dtype("I64"), "torch.IntStorage": dtype("I32"),
	"torch.ShortStorage": dtype("I16"), "torch.CharStorage": dtype("I8"),
	"torch.ByteStorage": dtype("U8"), "torch.BoolStorage": dtype("BOOL"), "torch.storage.UntypedStorage": dtype("U8"),
	"torch.float32": dtype("F32"), "torch.float16": dtype("F16"), "torch.bfloat16": dtype("BF16"),
	"torch.uint32":        dtype("U32"),
	"torch.float8_e4m3fn": dtype("F8_E4M3"), "torch.float8_e5m2": dtype("F8_E5M2"),
	"torch.float8_e8m0fnu": dtype("F8_E8M0"),
}

func (r *Reader) lookUp(module, name string) any {
	value, ok := allowed[module+"."+name]
	if !ok {
		r.failf("its pickle asks for %.80q, which %w", module+"."+name, ErrForbidden)
	}
	return value
}

// item returns a tuple's item if it is a T, and else fails.
func item[T any](r *Reader, tuple []any, index int) (value T) {
	ok := false
	if index < len(tuple) {
		value, ok = tuple[index].(T)
	}
	if !ok {
		r.failf("its pickle does not describe tensors as torch.save does")
	}
	return value
}

func (r *Reader) count(tuple []any, index int) int64 {
	n := item[int64](r, tuple, index)
	if n < 0 {
		r.failf("its pickle has the negative size %d", n)
	}
	return n
}

func (r *Reader) counts(tuple []any) []int64 {
	if len(tuple) > maxDimensions {
		r.failf("%d dimensions are past the limit of %d", len(tuple), maxDimensions)
		return nil
	}
	counts := make([]int64, len(tuple))
	for i := range counts {
		counts[i] = r.count(tuple, i)
	}
	return counts
}

// build returns what a call would.
func (r *Reader) build(callee, arguments any) any {
	call := []any{callee, arguments}
	f, args := item[function](r, call, 0), item[[]any](r, call, 1)
	if f == makeSubclass { // only torch.Tensor is allowed, so it changes nothing
		f, args = item[function](r, args, 0), item[[]any](r, args, 2)
	}
	switch {
	case f == makeDict && len(args) == 0:
		return Dict{}
	case f == makeSize:
		return item[[]any](r, args, 0)
	case f == makeParameter:
		return item[*Tensor](r, args, 0)
	case f != makeTensor && f != makeTypedTensor:
		r.failf("its pickle does not describe tensors as torch.save does")
		return nil
	}
	t := &Tensor{
		Storage: item[*Storage](r, args, 0), Offset: r.count(args, 1),
		Shape: r.counts(item[[]any](r, args, 2)), Strides: r.counts(item[[]any](r, args, 3)),
	}
	if r.err != nil || len(t.Shape) != len(t.Strides) {
		r.failf("its pickle has a tensor with %d sizes and %d strides", len(t.Shape), len(t.Strides))
		return nil
	}
	t.DType = t.Storage.DType
	if f == makeTypedTensor {
		t.DType = string(item[dtype](r, args, 6))
	}
	if flags, _ := args[len(args)-1].(Dict); flags["neg"] == true {
		r.failf("its pickle has a tensor with a pending negation")
	}
	return t
}

// storage reads a persistent id: ("storage", type, key, device, size), and in the
// legacy form a view, which no PyTorch since 0.4 writes.
func (r *Reader) storage(id any) *Storage {
	fields := item[[]any](r, []any{id}, 0)
	s := &Storage{DType: string(item[dtype](r, fields, 1)), Key: item[string](r, fields, 2), Size: r.count(fields, 4)}
	if item[string](r, fields, 0) != "storage" || len(fields) > 5 && fields[5] != nil {
		r.failf("its pickle refers to something other than a whole storage")
	}
	if r.Storages[s.Key] == nil {
		r.Storages[s.Key] = s
	}
	return r.Storages[s.Key]
}
