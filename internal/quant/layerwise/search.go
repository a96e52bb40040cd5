package layerwise

import "math"

// A level of damping is that many factors of dampingStep on the one that the sums call for.
const (
	dampingStep               = 3
	lowestLevel, highestLevel = -3, 3
	plainLevel                = highestLevel + 1 // no feedback
)

// tie is the share by which a loss must be lower to count as such.
const tie = 0.01

// search looks for the level of damping with the least loss.
type search struct {
	level *int
	loss  func(level int) (float32, error)
	start int
	least float32
}

// descend moves each search's level up, or else down, for as long as that lowers its loss.
// They go in step, so that they share a level's factor before it makes room for the next.
func descend(searches ...*search) (err error) {
	for _, s := range searches {
		s.start = *s.level
		s.least, err = s.loss(s.start)
		if err != nil {
			return err
		}
	}
	for _, step := range []int{1, -1} {
		for steps := range highestLevel - lowestLevel {
			for _, s := range searches {
				if err := s.move(s.start+steps*step, step); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// move takes a step if the search has come as far as a level, and the next one loses less.
func (s *search) move(from, step int) error {
	next := from + step
	if *s.level != from || next < lowestLevel || next > highestLevel {
		return nil
	}
	tried, err := s.loss(next)
	if err == nil && tried < s.least-tie*float32(math.Abs(float64(s.least))) {
		*s.level, s.least = next, tried
	}
	return err
}
