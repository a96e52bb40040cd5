package chat

import (
	"testing"

	"github.com/zenlm/zq/internal/pyjson"
)

func TestTypedRolesReachTheTemplateRespelled(t *testing.T) {
	for typed, want := range map[string]string{
		"Assistant": "assistant", " user ": "user", "SYSTEM:": "system", "tool.": "tool", "ｕｓｅｒ": "user",
		"Observation": "Observation", "user2": "user2",
	} {
		row := pyjson.Object{{Key: "role", Value: typed}, {Key: "content", Value: "Hi"}}
		messages, err := ParseMessages([]any{row})
		if err != nil {
			t.Fatal(err)
		}
		if seen := messageValues(messages)[0].(pyjson.Object).Get("role"); messages[0].Role != want || seen != want {
			t.Errorf("%q is read as %q, and the template sees %q; want %q", typed, messages[0].Role, seen, want)
		}
		if row.Get("role") != typed {
			t.Errorf("the caller's %q was changed", typed)
		}
	}
}
