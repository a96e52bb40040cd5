package gpu

import "github.com/zenlm/zq/internal/compute/cuda"

// Score compares two predictions of a token. Logarithms are natural.
type Score struct {
	Loss, BaseLoss, Divergence float64
	Top, BaseTop               int32
}

// Compare scores logits against a base's, which may be the same. Both are [targets][vocabulary], on the queue's GPU.
func (q *Queue) Compare(logits, base Memory, targets []int32, vocabulary int) []Score {
	const threads, scoreFloats = 256, 8
	scores := make([]Score, len(targets))
	in, out := q.Grow(&q.hostInputs, len(targets)), q.Grow(&q.hostOutputs, scoreFloats*len(targets))
	Upload(q, in, targets)
	launch(q, kernel{"score", "compare"}, grid(len(targets), 1, 1, threads, 2*threads), struct {
		logits, base, targets, scores cuda.Address
		vocabulary, _                 int32
	}{logits.at, base.at, in.at, out.at, int32(vocabulary), 0})
	Download(q, scores, out)
	return scores
}
