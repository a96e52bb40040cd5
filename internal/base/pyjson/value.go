package pyjson

import (
	"bytes"
	"encoding/json"
	"math"
	"strconv"
)

// Object is a JSON object in the document's order. Its keys are distinct.
type Object []Member

// Member is one entry of an Object.
type Member struct {
	Key   string
	Value any
}

// Get returns the value of a key, or nil.
func (o Object) Get(key string) any {
	for _, member := range o {
		if member.Key == key {
			return member.Value
		}
	}
	return nil
}

// Parse reads a document as Python's json.loads does. A value is nil, bool,
// string, int64, float64 (1.0 stays one), json.Number (an integer beyond int64),
// []any or Object. A fault in the document is an *Error.
func Parse(data []byte) (any, error) {
	data, err := Text(data)
	if err != nil {
		return nil, err
	}
	standard, err := standardize(data, "null")
	if err != nil {
		return nil, err
	}
	if !json.Valid(standard) {
		return nil, explain(standard, json.Unmarshal(standard, new(any)))
	}
	p := parser{data: data}
	return p.value(), nil
}

// parser walks a document that is known to be valid.
type parser struct {
	data []byte
	at   int
}

// peek skips blanks and separators, and returns the byte after them.
func (p *parser) peek() byte {
	for {
		switch c := p.data[p.at]; c {
		case ' ', '\t', '\r', '\n', ',', ':':
			p.at++
		default:
			return c
		}
	}
}

func (p *parser) value() any {
	switch p.peek() {
	case '"':
		return p.text()
	case '[':
		list := []any{}
		for p.at++; p.peek() != ']'; {
			list = append(list, p.value())
		}
		p.at++
		return list
	case '{':
		object, places := Object{}, map[string]int{}
		for p.at++; p.peek() != '}'; {
			key := p.text()
			// A repeated key keeps its first place and takes its last value.
			place, seen := places[key]
			if !seen {
				place, places[key] = len(object), len(object)
				object = append(object, Member{Key: key})
			}
			object[place].Value = p.value()
		}
		p.at++
		return object
	}
	return p.scalar()
}

func (p *parser) text() string {
	start := p.at
	p.at = stringEnd(p.data, start)
	quoted := p.data[start:p.at]
	if bytes.IndexByte(quoted, '\\') < 0 {
		return string(quoted[1 : len(quoted)-1])
	}
	var text string
	_ = json.Unmarshal(quoted, &text) // the document is valid
	return text
}

func (p *parser) scalar() any {
	word := p.data[p.at:]
	if end := bytes.IndexAny(word, " \t\r\n,]}"); end >= 0 {
		word = word[:end]
	}
	p.at += len(word)
	switch string(word) {
	case "null":
		return nil
	case "true":
		return true
	case "false":
		return false
	case "NaN":
		return math.NaN()
	}
	if bytes.ContainsAny(word, ".eEI") {
		number, _ := strconv.ParseFloat(string(word), 64) // out of range gives ±Inf, as in Python
		return number
	}
	if number, err := strconv.ParseInt(string(word), 10, 64); err == nil {
		return number
	}
	return json.Number(word)
}
