// Command logits prints the native logits after a text, for the test of the browser's. It
// keeps keys and values in float32, as that does. Its arguments are a model and the text.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/job"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx := context.Background()
	m := must(engine.Open(ctx, os.Args[1], job.Settings{}))
	m.CacheType = gguf.F32
	logits := must(must(reply.Start(ctx, m, reply.Options{Raw: true})).Logits(ctx, os.Args[2]))
	must(os.Stdout.Write(must(json.Marshal(logits))))
}
