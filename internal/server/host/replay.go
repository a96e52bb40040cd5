package host

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/parse"
)

const (
	// A hash puts each call in one of replayPlaces slots, so a new one may push out an old one.
	replayPlaces   = 1 << 13
	maxReplayBytes = 32 << 10
	replayVersion  = 1
)

// replays remembers tool calls as they were sampled. Clients send them back in another order and spacing, and a
// prompt made of that would miss the KV cache from there on.
type replays struct {
	folder string // or ""
	mutex  sync.Mutex
	byName map[string]storedCall
}

type storedCall struct {
	Version   int    `json:"zq_call_version"`
	Meaning   string `json:"meaning"`
	Arguments string `json:"arguments"`
	Text      string `json:"text"`
}

func newReplays(folder string) *replays {
	if folder != "" {
		folder = filepath.Join(folder, "calls")
	}
	return &replays{folder: folder, byName: map[string]storedCall{}}
}

func placeOf(key string) string {
	sum := sha256.Sum256([]byte(key))
	return fmt.Sprintf("%04x.json", (int(sum[0])<<8|int(sum[1]))%replayPlaces)
}

// add keeps a call by its id, and by its meaning for the protocols without ids.
func (r *replays) add(call parse.Call) {
	own := storedCall{replayVersion, call.Meaning(), call.Arguments, call.Text}
	data, _ := json.Marshal(own) // it is only text
	if own.Meaning == "" || len(data) > maxReplayBytes {
		return
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, key := range []string{call.ID, own.Meaning} {
		r.byName[placeOf(key)] = own
		if r.folder != "" {
			// A call that is not stored costs only some prompt tokens, and find checks what it reads.
			_ = os.MkdirAll(r.folder, 0o700)
			_ = os.WriteFile(filepath.Join(r.folder, placeOf(key)), data, 0o600)
		}
	}
}

// find returns a call of the same meaning as it was sampled.
func (r *replays) find(call parse.Call) (parse.Call, bool) {
	wanted := call.Meaning()
	if wanted == "" {
		return call, false
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, key := range []string{call.ID, wanted} {
		own := r.byName[placeOf(key)]
		if own.Meaning != wanted && r.folder != "" {
			data, _ := pyjson.ReadBytes(filepath.Join(r.folder, placeOf(key)), maxReplayBytes) // it may not be there
			_ = json.Unmarshal(data, &own)
		}
		sampled := parse.Call{ID: call.ID, Name: call.Name, Arguments: own.Arguments, Text: own.Text}
		isWhole := own.Text == "" || strings.Contains(own.Text, own.Arguments)
		if own.Version == replayVersion && sampled.Meaning() == wanted && isWhole {
			return sampled, true
		}
	}
	return call, false
}
