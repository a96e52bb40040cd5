package host

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/zenlm/zq/internal/answer"
	"github.com/zenlm/zq/internal/pyjson"
	"github.com/zenlm/zq/internal/tokenizer"
)

const (
	// A call's place is one of so many, by a hash, so a new one may push out an old one.
	replayPlaces   = 1 << 13
	maxReplayBytes = 32 << 10
	replayVersion  = 1
)

// replays remembers tool calls as they were sampled. Clients send them back in another
// order and spacing, and a prompt made of that would part from the cache there.
type replays struct {
	folder string // or ""
	mutex  sync.Mutex
	byName map[string]remembered
}

type remembered struct {
	Version   int    `json:"zq_call_version"`
	Meaning   string `json:"meaning"`
	Arguments string `json:"arguments"`
	Text      string `json:"text"`
}

func newReplays(folder string) *replays {
	if folder != "" {
		folder = filepath.Join(folder, "calls")
	}
	return &replays{folder: folder, byName: map[string]remembered{}}
}

func placeOf(key string) string {
	sum := sha256.Sum256([]byte(key))
	return fmt.Sprintf("%04x.json", (int(sum[0])<<8|int(sum[1]))%replayPlaces)
}

// add keeps a call by its id, and by its meaning for the protocols without ids.
func (r *replays) add(id string, call answer.Call) {
	own := remembered{replayVersion, call.Meaning(), call.Arguments, call.Text}
	data, _ := json.Marshal(own) // it is only text
	if len(data) > maxReplayBytes {
		return
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, key := range []string{id, own.Meaning} {
		if r.byName[placeOf(key)] = own; r.folder != "" && os.MkdirAll(r.folder, 0o700) == nil {
			_ = os.WriteFile(filepath.Join(r.folder, placeOf(key)), data, 0o600) // find checks what it reads
		}
	}
}

func (r *replays) find(call Call) (own remembered, ok bool) {
	wanted := answer.Call{Name: call.Name, Arguments: call.Arguments}.Meaning()
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, key := range []string{call.ID, wanted} {
		if own = r.byName[placeOf(key)]; own.Meaning != wanted && r.folder != "" {
			data, _ := pyjson.ReadBytes(filepath.Join(r.folder, placeOf(key)), maxReplayBytes) // it may not be there
			_ = json.Unmarshal(data, &own)
		}
		if own.Version == replayVersion && wanted != "" && (answer.Call{Name: call.Name, Arguments: own.Arguments}).Meaning() == wanted && (own.Text == "" || strings.Contains(own.Text, own.Arguments)) {
			return own, true
		}
	}
	return own, false
}

// replay puts remembered calls in the place of their stand-ins.
type replay struct {
	mark   string
	swaps  *strings.Replacer
	failed bool
}

// standIns returns the messages with a stand-in for the arguments of each call that is
// remembered, and their replay, which is nil if there are none.
func (r *replays) standIns(messages []Message, t *tokenizer.Tokenizer) ([]Message, *replay) {
	var swaps []string
	messages, mark := slices.Clone(messages), rand.Text()
	for i := range messages {
		messages[i].Calls = slices.Clone(messages[i].Calls)
		for j, call := range messages[i].Calls {
			own, ok := r.find(call)
			if !ok || t.FindControl(own.Text+own.Arguments) != nil {
				continue
			}
			standIn := fmt.Sprintf(`{"%s": %d}`, mark, len(swaps))
			for _, key := range []string{"arguments", "parameters"} {
				if own.Text != "" {
					swaps = append(swaps, fmt.Sprintf(`{"name": %s, "%s": %s}`, strconv.Quote(call.Name), key, standIn), own.Text)
				}
			}
			swaps, messages[i].Calls[j].Arguments = append(swaps, standIn, own.Arguments), standIn
		}
	}
	if swaps == nil {
		return messages, nil
	}
	return messages, &replay{mark: mark, swaps: strings.NewReplacer(swaps...)}
}

func (r *replay) rewrite(prompt string) string {
	prompt = r.swaps.Replace(prompt)
	r.failed = r.failed || strings.Contains(prompt, r.mark)
	return prompt
}
