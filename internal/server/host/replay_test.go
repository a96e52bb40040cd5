package host

import "testing"

func TestACallOfVersion1IsFound(t *testing.T) {
	own, ok := newReplays("testdata/v1").find(Call{ID: "call_1", Name: "add", Arguments: `{"a":1,"b":2}`})
	if !ok || own.Arguments != `{"b": 2,  "a": 1}` {
		t.Errorf("found %+v, %t", own, ok)
	}
}
