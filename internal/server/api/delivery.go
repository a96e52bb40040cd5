package api

import (
	"math"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

// delivery is how a completion of OpenAI's or llama-server's is to be sent.
type delivery struct {
	streams, counts bool
	// timed puts the timings in every chunk, and not only in the last.
	timed bool
	pause time.Duration
	// keep, if not nil, has the only fields of a reply that are wanted.
	keep []string
}

// delivery reads those settings, and also how many answers there are, and what is told of their tokens.
func (f *fields) delivery(r *decode.Request) delivery {
	r.Choices = orZero(f.get("n", "n_cmpl").integer(1, host.MaxChoices))
	r.ReturnTokens = f.get("return_tokens").is(false)
	r.AfterSampling = f.get("post_sampling_probs").is(false)
	if top := f.get("n_probs").integer(0, host.MaxLogprobs); orZero(top) > 0 {
		r.Logprobs = top
	}
	d := delivery{
		streams: f.get("stream").is(false),
		counts:  f.get("stream_options").object().get("include_usage").is(false),
		timed:   f.get("timings_per_token").is(false),
		pause:   silence,
	}
	r.ReportProgress = f.get("return_progress").is(false) && d.streams
	if seconds := f.get("sse_ping_interval").integer(-1, unbounded); seconds != nil {
		d.pause = time.Duration(*seconds) * time.Second
		if *seconds <= 0 {
			d.pause = math.MaxInt64
		}
	}
	if keep := f.get("response_fields"); !keep.empty() {
		d.keep = keep.texts()
		keep.must(len(d.keep) <= maxKeys, "a short list")
	}
	return d
}

// pick returns the wanted fields of a reply. A name with slashes is a path, whose value moves to the top.
func (d delivery) pick(reply object) object {
	if d.keep == nil {
		return reply
	}
	picked := object{}
	for _, path := range d.keep {
		var value any = reply
		for step := range strings.SplitSeq(path, "/") {
			within, _ := value.(object)
			value = within[step]
		}
		if value != nil {
			picked[path] = value
		}
	}
	return picked
}

// timings is llama-server's account of a request's time.
func timings(u decode.Usage) object {
	t := object{"cache_n": u.Cached}
	add := func(phase string, tokens int, spent time.Duration) {
		perToken, perSecond := 0.0, 0.0
		if tokens > 0 && spent > 0 {
			perToken, perSecond = milliseconds(spent)/float64(tokens), float64(tokens)/spent.Seconds()
		}
		t[phase+"_n"], t[phase+"_ms"] = tokens, milliseconds(spent)
		t[phase+"_per_token_ms"], t[phase+"_per_second"] = perToken, perSecond
	}
	add("prompt", u.Prompt-u.Cached, u.PromptTime)
	add("predicted", u.Output, u.OutputTime)
	if u.Drafted > 0 {
		t["draft_n"], t["draft_n_accepted"] = u.Drafted, u.Accepted
	}
	return t
}

func milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// annotate adds to the chunk of an event what llama-server tells of the work.
func (d delivery) annotate(chunk object, e decode.Event, stream *host.Stream) {
	if e.Usage != nil {
		chunk["timings"] = timings(*e.Usage)
	} else if d.timed {
		chunk["timings"] = timings(stream.Usage())
	}
	if p := e.Progress; p != nil {
		chunk["prompt_progress"] = object{
			"total": p.Total, "cache": p.Cached, "processed": p.Done, "time_ms": p.Time.Milliseconds(),
		}
	}
}
