package hub

import (
	"fmt"
	"sync"
	"time"

	"github.com/zenlm/zq/job"
)

const progressInterval = 100 * time.Millisecond

// meter reports files that download at once as one stage, and passes on one event at a time.
type meter struct {
	mutex    sync.Mutex
	progress job.Progress
	stage    string
	arrived  map[string]int64 // by checksum
	done     int64
	total    int64
	reported time.Time
}

func newMeter(progress job.Progress, model id, files listing, names []string) *meter {
	m := &meter{progress: progress, arrived: map[string]int64{}}
	m.stage = fmt.Sprintf("download %d files of %s", len(names), model)
	if len(names) == 1 {
		m.stage = "download " + names[0]
	}
	for _, name := range names {
		e := files[name]
		if _, counted := m.arrived[e.checksum()]; !counted {
			m.arrived[e.checksum()] = 0
			m.total += e.Size
		}
	}
	return m
}

func (m *meter) send(e job.Event) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if m.progress != nil {
		m.progress(e)
	}
}

// advance holds back a file's last byte for finish, so that the stage ends only when all is verified.
func (m *meter) advance(e entry, done int64) { m.set(e, min(done, e.Size-1)) }

func (m *meter) finish(e entry) { m.set(e, e.Size) }

func (m *meter) set(e entry, done int64) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	before, counted := m.arrived[e.checksum()]
	if !counted || done == before {
		return
	}
	m.arrived[e.checksum()] = done
	m.done += done - before
	if m.done == m.total || time.Since(m.reported) >= progressInterval {
		m.reported = time.Now()
		m.progress.Bytes(m.stage, m.done, m.total)
	}
}
