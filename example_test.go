package zq_test

import (
	"context"
	"fmt"
	"log"

	"github.com/zenlm/zq"
)

func Example() {
	ctx := context.Background()
	model, err := zq.Open(ctx, "HuggingFaceTB/SmolLM2-135M-Instruct", zq.Options{Quantization: "Q8_0"})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = model.Close() }()
	for piece, err := range model.Generate(ctx, "Why is the sky blue?", zq.GenerateOptions{MaxTokens: 64}) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Print(piece)
	}
}

func ExampleModel_Chat() {
	ctx := context.Background()
	model, err := zq.Open(ctx, "HuggingFaceTB/SmolLM2-135M-Instruct", zq.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = model.Close() }()
	messages := []zq.Message{{Role: "system", Content: "Be brief."}, {Role: "user", Content: "Name a fruit."}}
	for piece, err := range model.Chat(ctx, messages, zq.GenerateOptions{Temperature: 0.7, MaxTokens: 32}) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Print(piece)
	}
}

func ExampleModel_Embed() {
	ctx := context.Background()
	model, err := zq.Open(ctx, "sentence-transformers/all-MiniLM-L6-v2", zq.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = model.Close() }()
	vector, err := model.Embed(ctx, "A quiet harbour.")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(vector))
}

func ExampleModel_Complete() {
	ctx := context.Background()
	model, err := zq.Open(ctx, "HuggingFaceTB/SmolLM2-135M-Instruct", zq.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = model.Close() }()
	schema := `{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}`
	answer, err := model.Complete(ctx, zq.Request{
		Turns:           []zq.Turn{{Role: "user", Content: "Name the capital of France, as JSON."}},
		GenerateOptions: zq.GenerateOptions{Schema: []byte(schema), MaxTokens: 32},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(answer.Content, answer.FinishReason, answer.Usage.OutputTokens)
}
