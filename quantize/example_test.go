package quantize_test

import (
	"context"
	"fmt"
	"log"

	"github.com/zenlm/zq/quantize"
)

func ExampleRun() {
	result, err := quantize.Run(context.Background(), quantize.Options{
		Model: "HuggingFaceTB/SmolLM2-135M-Instruct", Type: "Q4_K_M", Method: "rtn", Chunks: 8,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Output, result.Bytes)
}
