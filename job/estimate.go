package job

// Estimate is what a job will take on this machine's processor.
type Estimate struct {
	// DownloadBytes are the weights that are still on the hub. Seconds does not count fetching them.
	DownloadBytes int64 `json:"download_bytes"`
	// OutputBytes stay when the job is done. ScratchBytes is the most that it has on disk besides.
	OutputBytes  int64 `json:"output_bytes"`
	ScratchBytes int64 `json:"scratch_bytes"`
	// MemoryBytes is the most that is resident at once, and Seconds the sum over the Steps.
	MemoryBytes int64   `json:"memory_bytes"`
	Seconds     float64 `json:"seconds"`
	Steps       []Step  `json:"steps"`
	// Notes are sentences on what is not counted.
	Notes []string `json:"notes,omitempty"`
}

// Step is one stage of a job.
type Step struct {
	// Stage is that of its events. Of names the file that it works on, in a job with several.
	Stage       string  `json:"stage"`
	Of          string  `json:"of,omitempty"`
	Seconds     float64 `json:"seconds"`
	MemoryBytes int64   `json:"memory_bytes"`
	// Shared, if not "", is the same for all steps whose result is saved by the first, for the others to use.
	Shared string `json:"-"`
}

// Add appends steps, and counts their time and memory.
func (e *Estimate) Add(steps ...Step) {
	for _, step := range steps {
		e.Steps = append(e.Steps, step)
		e.Seconds += step.Seconds
		e.MemoryBytes = max(e.MemoryBytes, step.MemoryBytes)
	}
}
