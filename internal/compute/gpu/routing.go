package gpu

import "github.com/zenlm/zq/internal/compute/cuda"

// Router says how tokens choose experts. Its fields are those of graph.Router.
type Router struct {
	Count, Used, Groups, GroupsUsed int
	Sigmoid, Normalized             bool
	Scale                           float32
	Bias, Scales                    Memory
}

// Routing holds the experts that each token chose. It stays on the GPU, so that a step never waits
// for the host.
type Routing struct {
	chosen, weights, slots, picks, choices Buffer
	used, bundles, bundleSlots             int
}

// Slots returns the number of rows that the experts' products may fill.
func (r *Routing) Slots() int { return r.bundles * r.bundleSlots }

func (r *Routing) resize(experts, used, tokens int) {
	pairs := tokens * used
	r.used, r.bundleSlots = used, bundleSlots(pairs/experts)
	r.bundles = min(pairs, pairs/r.bundleSlots+experts)
}

// SlotsFor returns the Slots of a Routing of some tokens.
func SlotsFor(experts, used, tokens int) int {
	var r Routing
	r.resize(experts, used, tokens)
	return r.Slots()
}

// Route fills r from the router's logits, [tokens][Count].
func (q *Queue) Route(r *Routing, by Router, logits Memory, tokens int) {
	pairs := tokens * by.Used
	r.resize(by.Count, by.Used, tokens)
	chosen, weights, slots := q.Grow(&r.chosen, pairs), q.Grow(&r.weights, pairs), q.Grow(&r.slots, pairs)
	picks, choices := q.Grow(&r.picks, r.Slots()), q.Grow(&r.choices, r.bundles)
	launch(q, kernel{"experts", "choose"}, grid(tokens, 1, 1, lanes, 2*by.Count+by.Groups), struct {
		logits, bias, scales, weights, chosen                cuda.Address
		count, used, groups, groupsUsed, sigmoid, normalized int32
		scale, _                                             float32
	}{
		logits.at, by.Bias.at, by.Scales.at, weights.at, chosen.at,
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
