package model

import "fmt"

// Experts describes a mixture of experts, which a model lacks if Count is 0.
type Experts struct {
	// Each token goes through Used of the Count experts, and through all Shared ones.
	Count, Used, Shared int
	FeedForward         int // of one expert
	DenseLayers         int // the first ones, which have none
	// Sigmoid scores each expert alone, in place of a softmax over them.
	Sigmoid bool
	// The weights of a token's experts are their scores, brought to a sum of 1 if
	// Normalized, times Scale.
	Normalized bool
	Scale      float32
	// With several Groups, a token's experts come from the best GroupsUsed of them.
	Groups, GroupsUsed int
}

// In reports whether a layer has experts.
func (e Experts) In(layer int) bool { return e.Count > 0 && layer >= e.DenseLayers }

func (e Experts) check() error {
	switch {
	case e.Count == 0:
	case e.Count > maxExperts || e.Shared > maxExperts:
		return fmt.Errorf("%d experts are past the limit of %d", max(e.Count, e.Shared), maxExperts)
	case e.Used < 1 || e.Used > e.Count || e.FeedForward < 1:
		return fmt.Errorf("a token cannot use %d of %d experts of width %d", e.Used, e.Count, e.FeedForward)
	case e.Groups > 1 && (e.Count%e.Groups != 0 || e.Count < 2*e.Groups || e.GroupsUsed > e.Groups || e.GroupsUsed*e.Count/e.Groups < e.Used):
		return fmt.Errorf("a token cannot use %d of %d experts from %d of %d equal groups", e.Used, e.Count, e.GroupsUsed, e.Groups)
	}
	return nil
}

func expertKeys(s *Spec, k keys) {
	e := &s.Experts
	k.count(keyExperts, &e.Count, 0)
	k.count("expert_used_count", &e.Used, 0)
	k.count("expert_feed_forward_length", &e.FeedForward, s.FeedForward)
}

// experts adds a router and the stacked matrices of its experts. Checkpoints store those
// one by one, with gate and up fused as transformers 5 holds them, or stacked as MLX does.
func (l *layout) experts(s *Spec, to, from string) {
	e, modules := s.Experts, []string{from + "mlp.", from + "block_sparse_moe."}
	l.module(Slot{Name: to + "ffn_gate_inp", Shape: []int{s.Width, e.Count}, Float32: true}, never, modules[0]+"gate", modules[1]+"gate")
	for i, part := range []struct{ name, mixtral string }{{"gate", "w1"}, {"up", "w3"}, {"down", "w2"}} {
		slot := Slot{Name: to + "ffn_" + part.name + "_exps", Shape: []int{s.Width, e.FeedForward, e.Count}}
		fused := Form{Name: "experts.gate_up_proj", Shape: []int{e.Count, 2 * e.FeedForward, s.Width}, Period: 2 * e.FeedForward, First: i * e.FeedForward, Take: e.FeedForward}
		if part.name == "down" {
			slot.Shape = []int{e.FeedForward, s.Width, e.Count}
			fused = Form{Name: "experts.down_proj", Shape: reversed(slot.Shape)}
		}
		for j, module := range modules {
			for _, form := range []Form{
				{Name: "experts.%d." + []string{part.name + "_proj", part.mixtral}[j] + ".weight", Count: e.Count, Shape: reversed(slot.Shape[:2])},
				fused, {Name: "switch_mlp." + part.name + "_proj.weight", Shape: reversed(slot.Shape)},
			} {
				form.Name = module + form.Name
				slot.Forms = append(slot.Forms, form)
			}
		}
		l.module(slot, never)
	}
}
