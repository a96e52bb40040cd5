package imatrix_test

import (
	"context"
	"fmt"
	"log"

	"github.com/zenlm/zq/imatrix"
)

func ExampleRun() {
	result, err := imatrix.Run(context.Background(), imatrix.Options{
		Model: "HuggingFaceTB/SmolLM2-135M-Instruct", Chunks: 8, Output: "imatrix.gguf",
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Output, result.Entries)
}
