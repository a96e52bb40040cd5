package tokenizer

// symbol is one token of a word being merged: bytes start to end of the word.
type symbol struct {
	id, start, end int32
	// previous and next index the neighbours, or are none.
	previous, next int32
}

// candidate is a possible merge of symbol left with its neighbour, which ended at
// byte end when the candidate was made.
type candidate struct {
	cost          float32
	left, end, id int32
}

func (c candidate) precedes(other candidate) bool {
	return c.cost < other.cost || c.cost == other.cost && c.left < other.left
}

// pairing returns the token that two neighbours merge into and its cost, or none.
type pairing func(left, right symbol) (id int32, cost float32)

// merger joins the symbols of a word, cheapest and then leftmost pair first, in
// O(n log n) time. Its buffers are reused from word to word.
type merger struct {
	symbols []symbol
	heap    []candidate
}

func (m *merger) reset() { m.symbols = m.symbols[:0] }

func (m *merger) add(id int32, start, end int) {
	n := int32(len(m.symbols))
	m.symbols = append(m.symbols, symbol{id, int32(start), int32(end), n - 1, n + 1})
}

// merge returns the symbols that remain, which are valid until reset.
func (m *merger) merge(pair pairing) []symbol {
	symbols := m.symbols
	if len(symbols) < 2 {
		return symbols
	}
	symbols[len(symbols)-1].next = none
	for i := range symbols {
		m.consider(int32(i), pair)
	}
	for len(m.heap) > 0 {
		c := m.pop()
		left := &symbols[c.left]
		// Symbols only grow, so a pair that changed has another end.
		if left.next == none || symbols[left.next].end != c.end {
			continue
		}
		right := &symbols[left.next]
		left.id, left.end, left.next = c.id, c.end, right.next
		right.next = none
		if left.next != none {
			symbols[left.next].previous = c.left
		}
		m.consider(left.previous, pair)
		m.consider(c.left, pair)
	}
	count := 0
	for i := int32(0); i != none; count++ {
		symbols[count] = symbols[i]
		i = symbols[count].next
	}
	return symbols[:count]
}

func (m *merger) consider(left int32, pair pairing) {
	if left == none || m.symbols[left].next == none {
		return
	}
	right := m.symbols[m.symbols[left].next]
	if id, cost := pair(m.symbols[left], right); id != none {
		m.push(candidate{cost, left, right.end, id})
	}
}

// push and pop keep a binary heap; container/heap would allocate for each item.
func (m *merger) push(c candidate) {
	m.heap = append(m.heap, c)
	at := len(m.heap) - 1
	for ; at > 0 && c.precedes(m.heap[(at-1)/2]); at = (at - 1) / 2 {
		m.heap[at] = m.heap[(at-1)/2]
	}
	m.heap[at] = c
}

func (m *merger) pop() candidate {
	heap, size := m.heap, len(m.heap)-1
	top, last := heap[0], heap[size]
	at := 0
	for child := 1; child < size; at, child = child, 2*child+1 {
		if child+1 < size && heap[child+1].precedes(heap[child]) {
			child++
		}
		if !heap[child].precedes(last) {
			break
		}
		heap[at] = heap[child]
	}
	heap[at], m.heap = last, heap[:size]
	return top
}
