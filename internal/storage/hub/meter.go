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

// uploadMeter reports files that go one after another, each in parts, as one stage. Like meter, it
// passes on one event at a time.
type uploadMeter struct {
	meter
	finished int64           // the bytes of the earlier files
	parts    map[int64]int64 // the bytes sent of the current file, by the start of the part
}

func (m *uploadMeter) begin(stage string, total int64) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.stage, m.total, m.done, m.finished, m.parts = stage, total, 0, 0, map[int64]int64{}
}

// beginFile forgets the parts of an attempt that has failed.
func (m *uploadMeter) beginFile() { m.finishFile(0) }

func (m *uploadMeter) finishFile(size int64) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	clear(m.parts)
	m.finished += size
	m.done = m.finished
	m.progress.Bytes(m.stage, m.done, m.total)
}

// part holds back the last byte, so that the stage ends only when the hub has confirmed all.
func (m *uploadMeter) part(start, sent int64) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.done += sent - m.parts[start]
	m.parts[start] = sent
	if time.Since(m.reported) >= progressInterval {
		m.reported = time.Now()
		m.progress.Bytes(m.stage, min(m.done, m.total-1), m.total)
	}
}
