package release_test

import (
	"context"
	"fmt"
	"log"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/release"
)

func ExampleRun() {
	result, err := release.Run(context.Background(), release.Options{
		Model: "HuggingFaceTB/SmolLM2-135M-Instruct", Folder: "upload", Types: []string{"Q8_0", "Q4_K_M"},
		Method: "rtn", Chunks: 8, Evaluation: eval.Options{Chunks: 2, MaxKLD: new(0.1)},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Folder, result.Verdict)
}
