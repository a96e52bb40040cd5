package convert_test

import (
	"context"
	"fmt"
	"log"

	"github.com/zenlm/zq/convert"
)

func ExampleRun() {
	result, err := convert.Run(context.Background(), convert.Options{
		Model: "HuggingFaceTB/SmolLM2-135M-Instruct", Output: "model.gguf", Verify: true,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Output, result.Type, result.Verdict)
}
