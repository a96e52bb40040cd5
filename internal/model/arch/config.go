package arch

import (
	"fmt"
	"maps"
	"math"
	"slices"
)

// config reads a JSON object, in which null stands for an absent key. It keeps
// the first error, and returns the fallback for a bad value.
type config struct {
	values map[string]any
	path   string // of a nested object, with a final dot
	err    *error
}

func (c *config) fail(err error) {
	if *c.err == nil {
		*c.err = err
	}
}

func (c *config) reject(key, want string) {
	c.fail(fmt.Errorf("%s%s is %.60q, but must be %s", c.path, key, fmt.Sprint(c.values[key]), want))
}

func (c *config) has(key string) bool { return c.values[key] != nil }

// without returns a copy that lacks a key.
func (c *config) without(key string) *config {
	values := maps.Clone(c.values)
	delete(values, key)
	return &config{values: values, path: c.path, err: c.err}
}

func lookup[T any](c *config, key string, fallback T, want string) T {
	if value, ok := c.values[key].(T); ok {
		return value
	}
	if c.has(key) {
		c.reject(key, want)
	}
	return fallback
}

func (c *config) flag(key string, fallback bool) bool {
	return lookup(c, key, fallback, "true or false")
}

func (c *config) text(key, fallback string) string { return lookup(c, key, fallback, "a string") }

func (c *config) number(key string, fallback float64) float64 {
	return lookup(c, key, fallback, "a number")
}

func (c *config) object(key string) *config {
	return &config{values: lookup[map[string]any](c, key, nil, "an object"), path: c.path + key + ".", err: c.err}
}

func (c *config) texts(key string) []string {
	var texts []string
	for _, item := range lookup[[]any](c, key, nil, "a list of strings") {
		text, ok := item.(string)
		if !ok {
			c.reject(key, "a list of strings")
		}
		texts = append(texts, text)
	}
	return texts
}

// positive returns a number that stays finite and above zero as a float32.
func (c *config) positive(key string, fallback float64) float64 {
	value := c.number(key, fallback)
	if c.has(key) && !isPositive(value) {
		c.reject(key, "a finite number above 0")
		return fallback
	}
	return value
}

// amount is positive for a key that may be 0, as it is when absent.
func (c *config) amount(key string) float32 {
	if c.number(key, 0) == 0 {
		return 0
	}
	return float32(c.positive(key, 0))
}

// positives returns a list of so many positive numbers.
func (c *config) positives(key string, count int) (values []float32) {
	for _, item := range lookup[[]any](c, key, nil, "a list") {
		if number, _ := item.(float64); isPositive(number) {
			values = append(values, float32(number))
		}
	}
	if items, _ := c.values[key].([]any); len(values) != count || len(items) != count {
		c.reject(key, fmt.Sprintf("a list of %d numbers above 0", count))
	}
	return values
}

// count is size for a key that may be 0.
func (c *config) count(key string, fallback int) int {
	if c.number(key, 1) == 0 {
		return 0
	}
	return c.size(key, fallback)
}

func isPositive(value float64) bool {
	return value >= math.SmallestNonzeroFloat32 && value <= math.MaxFloat32
}

func (c *config) size(key string, fallback int) int {
	value := c.number(key, float64(fallback))
	if c.has(key) && (value < 1 || value > maxSize || value != math.Trunc(value)) {
		c.reject(key, fmt.Sprintf("a whole number from 1 to %d", maxSize))
		return fallback
	}
	return int(value)
}

// nullableSize is for the few keys whose null differs from their absence.
func (c *config) nullableSize(key string, absent, null int) int {
	if _, present := c.values[key]; present {
		return c.size(key, null)
	}
	return absent
}

// requireFlag refuses a switch that changes the arithmetic in a way that GGUF cannot express.
func (c *config) requireFlag(key string, only bool) {
	if c.flag(key, only) != only {
		c.fail(fmt.Errorf("%s%s = %t is %w: a GGUF of this architecture cannot express it",
			c.path, key, !only, ErrUnsupported))
	}
}

// requireText is requireFlag for a name; the first allowed one is the default.
func (c *config) requireText(key string, allowed ...string) {
	if value := c.text(key, allowed[0]); !slices.Contains(allowed, value) {
		c.fail(fmt.Errorf("%s%s %.60q is %w: a GGUF of this architecture always runs with %s",
			c.path, key, value, ErrUnsupported, allowed[0]))
	}
}
