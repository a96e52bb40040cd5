package bench_test

import (
	"context"
	"fmt"
	"log"

	"github.com/zenlm/zq/bench"
)

func ExampleRun() {
	result, err := bench.Run(context.Background(), bench.Options{
		Shape: "qwen3-0.6b", Type: "Q4_0", Prompts: []int{64}, Decodes: []int{16},
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, row := range result.Rows {
		fmt.Printf("prompt %d, decode %d: %.0f tokens/s\n", row.Prompt, row.Decode, row.Mean)
	}
}
