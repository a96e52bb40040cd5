package eval_test

import (
	"context"
	"fmt"
	"log"

	"github.com/zenlm/zq/eval"
)

func ExampleRun() {
	result, err := eval.Run(context.Background(), eval.Options{
		Model: "HuggingFaceTB/SmolLM2-135M-Instruct", Base: "HuggingFaceTB/SmolLM2-135M", Chunks: 2, MaxKLD: new(0.05),
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Verdict, result.Failures)
}
