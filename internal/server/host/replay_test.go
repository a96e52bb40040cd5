package host

import (
	"testing"

	"github.com/zenlm/zq/internal/decode"
)

func TestACallOfVersion1IsFound(t *testing.T) {
	own, ok := newReplays("testdata/v1").find(decode.Call{ID: "call_1", Name: "add", Arguments: `{"a":1,"b":2}`})
	if !ok || own.Arguments != `{"b": 2,  "a": 1}` {
		t.Errorf("found %+v, %t", own, ok)
	}
}
