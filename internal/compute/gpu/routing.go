package gpu

import "github.com/zenlm/zq/internal/compute/cuda"

// Router says how tokens choose experts. Its fields are those of graph.Router.
type Router struct {
	Count, Used, Groups, GroupsUsed int
	Sigmoid, Normalized             bool
	Scale                           float32
	Bias                            Memory
}

// Routing holds the experts that each token chose. It stays on the GPU, so that a step never waits
// for the host.
type Routing struct {
	chosen, weights, slots, picks, choices Buffer
	used, bundles, bundleSlots             int
}

// Slots returns the number of rows that the experts' products may fill.
func (r *Routing) Slots() int { return r.bundles * r.bundleSlots }

// Route fills r from the router's logits, [tokens][Count].
func (q *Queue) Route(r *Routing, by Router, logits Memory, tokens int) {
	pairs := tokens * by.Used
	r.used, r.bundleSlots = by.Used, bundleSlots(pairs/by.Count)
	r.bundles = min(pairs, pairs/r.bundleSlots+by.Count)
	chosen, weights, slots := q.Grow(&r.chosen, pairs), q.Grow(&r.weights, pairs), q.Grow(&r.slots, pairs)
	picks, choices := q.Grow(&r.picks, r.Slots()), q.Grow(&r.choices, r.bundles)
	launch(q, kernel{"experts", "choose"}, grid(tokens, 1, 1, lanes, 2*by.Count+by.Groups), struct {
		logits, bias, weights, chosen                        cuda.Address
		count, used, groups, groupsUsed, sigmoid, normalized int32
		scale, _                                             float32
	}{
		logits.at, by.Bias.at, weights.at, chosen.at,
		int32(by.Count), int32(by.Used), int32(by.Groups), int32(by.GroupsUsed),
		flag(by.Sigmoid), flag(by.Normalized), by.Scale, 0,
	})
	launch(q, kernel{"experts", "sort_pairs"}, grid(1, 1, 1, rowThreads(by.Count), by.Count), struct {
		chosen, slots, picks, choices               cuda.Address
		pairs, used, count, bundleSlots, bundles, _ int32
	}{
		chosen.at, slots.at, picks.at, choices.at,
		int32(pairs), int32(by.Used), int32(by.Count), int32(r.bundleSlots), int32(r.bundles), 0,
	})
}
