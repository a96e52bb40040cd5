package prompt

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// The stop tokens are those of each family's generation_config.json, EOS first, and what else llama.cpp
// stops at. The other markers occur within an answer.
var familyStops = []struct{ templates, stops, others string }{
	{
		"Qwen3.5-4B NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 HuggingFaceTB-SmolLM3-3B",
		"<|im_end|> <|endoftext|>", "<|im_start|> <think> </think> <tool_call> </tool_call>",
	},
	{
		"google-gemma-4-31B-it",
		"<eos> <turn|> <|tool_response>", `<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>`,
	},
	{
		"openai-gpt-oss-120b",
		"<|return|> <|call|> <|endoftext|>", "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
	},
	{
		"GLM-4.6 GLM-4.7-Flash",
		"<|endoftext|> <|user|> <|observation|>",
		"[gMASK] <sop> <|system|> <|assistant|> <think> </think> <tool_call> </tool_call> <arg_key> </arg_value>",
	},
	{
		"LFM2-8B-A1B LFM2.5-8B-A1B LFM2.5-Instruct",
		"<|im_end|> <|endoftext|>", "<|im_start|> <|tool_call_start|> <|tool_call_end|> <think> </think>",
	},
	{
		"ibm-granite-granite-4.0 ibm-granite-granite-4.1",
		"<|end_of_text|>", "<|start_of_role|> <|end_of_role|> <tool_call> </tool_call>",
	},
	{
		"mistralai-Ministral-3-14B-Reasoning-2512 Mistral-Small-3.2-24B-Instruct-2506",
		"</s>", "<s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CALLS] [ARGS] [THINK] [/THINK]",
	},
	{
		"Kimi-K2-Instruct Kimi-K2-Thinking moonshotai-Kimi-K2",
		"[EOS] <|im_end|> [EOT]",
		"<|im_user|> <|im_assistant|> <|im_system|> <|im_middle|> <|tool_call_end|> <|tool_calls_section_end|>",
	},
}

// A fine-tune often lacks generation_config.json, so the template and the spellings must suffice.
func TestEachFamilyStopsRightWithOnlyItsTemplateAndEOS(t *testing.T) {
	source := os.Getenv("ZQ_TEST_LLAMA_SOURCE")
	if source == "" {
		t.Skip("real templates are outside data: set ZQ_TEST_LLAMA_SOURCE to a checkout of llama.cpp")
	}
	type object = map[string]any
	for _, family := range familyStops {
		stops := strings.Fields(family.stops)
		markers := slices.Concat(stops, strings.Fields(family.others))
		var added []object
		for i, marker := range markers {
			added = append(added, object{"id": 1 + i, "content": marker, "special": true})
		}
		for name := range strings.FieldsSeq(family.templates) {
			template := testenv.ReadFile(t, filepath.Join(source, "models/templates", name+".jinja"))
			dir, meta := t.TempDir(), new(gguf.Metadata)
			for file, content := range map[string]object{
				"tokenizer_config.json": {"eos_token": stops[0], "chat_template": string(template)},
				"tokenizer.json": {
					"added_tokens": added, "pre_tokenizer": object{"type": "ByteLevel"},
					"model": object{"vocab": object{"s": 0}},
				},
			} {
				data, err := json.Marshal(content)
				testenv.Must(t, err)
				testenv.Must(t, os.WriteFile(filepath.Join(dir, file), data, 0o600))
			}
			testenv.Must(t, Import(dir, meta, tokenizer.ImportOptions{}))
			l, err := Load(meta)
			testenv.Must(t, err)
			for i, marker := range markers {
				if got := l.Tokenizer.IsStop(int32(1 + i)); got != (i < len(stops)) {
					t.Errorf("%s: whether %q stops is %v", name, marker, got)
				}
			}
		}
	}
}
