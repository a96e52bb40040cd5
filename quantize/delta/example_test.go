package delta_test

import (
	"context"
	"fmt"
	"log"

	"github.com/zenlm/zq/quantize/delta"
)

func ExampleRun() {
	result, err := delta.Run(context.Background(), delta.Options{
		Base: "HuggingFaceTB/SmolLM2-135M", Fine: "HuggingFaceTB/SmolLM2-135M-Instruct", Lossless: true,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Output, result.Bytes, result.FineBytes)
}
