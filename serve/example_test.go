package serve_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/zenlm/zq/serve"
)

func ExampleRun() {
	ctx, stop := context.WithTimeout(context.Background(), 10*time.Second)
	defer stop()
	result, err := serve.Run(ctx, serve.Options{
		Models: []string{"HuggingFaceTB/SmolLM2-135M-Instruct"}, Address: "127.0.0.1:0",
		Ready: func(url string) { fmt.Println("listening at", url) },
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Requests, "requests")
}
