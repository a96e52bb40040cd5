package main

import (
	"path"
	"slices"
	"strings"
)

// habit is what zq does with some of llama.cpp's flags, where the command has no flag of that spelling.
type habit struct {
	// spellings are separated by spaces, and may end in *.
	spellings string
	// in, if not "", limits it to some commands.
	in string
	// same is zq's flag of the same meaning, which takes their place. values has those of llama.cpp's
	// that are spelled otherwise here, with "" for the default.
	same   string
	values map[string]string
	// advice is for a flag that has no such twin.
	advice string
}

// habitOf returns the first that fits.
func habitOf(spelling, command string) (habit, bool) {
	matches := func(pattern string) bool {
		matched, _ := path.Match(pattern, spelling) // the patterns are well formed
		return matched
	}
	for _, h := range slices.Concat(twins, counterparts, strangers) {
		applies := h.in == "" || slices.Contains(strings.Fields(h.in), command)
		if applies && slices.ContainsFunc(strings.Fields(h.spellings), matches) {
			return h, true
		}
	}
	return habit{}, false
}

// twins work as they are.
var twins = []habit{
	{spellings: "--usage", same: "--help"},
	{spellings: "-c --ctx-size", same: "--ctx"},
	{
		spellings: "-ngl --n-gpu-layers", same: "--gpu-layers",
		values: map[string]string{"auto": "", "-1": "", "all": "9999"},
	},
	{spellings: "-sm", same: "--split-mode"},
	{spellings: "-cmoe", same: "--cpu-moe"},
	{spellings: "-np --parallel", same: "--max-concurrent", values: map[string]string{"-1": ""}},
	{spellings: "--temp", same: "--temperature"},
	{spellings: "--typical", same: "--typical-p"},
	{spellings: "-s", same: "--seed", values: map[string]string{"-1": ""}},
	{spellings: "--predict --n-predict", same: "--max-tokens", values: map[string]string{"-1": "", "-2": ""}},
	{spellings: "-sys --system-prompt", same: "--system"},
	{spellings: "-no-cnv --no-conversation", same: "--raw"},
	{spellings: "-fa", same: "--flash-attn"},
	{spellings: "-hf -hfr --hf-repo", same: "--model"},
	{spellings: "-a", same: "--alias"},
	{spellings: "-md --model-draft --spec-draft-model", same: "--draft"},
	{spellings: "--draft-n --draft-max --spec-draft-n-max", same: "--draft-tokens"},
	{spellings: "--chat-template-file", same: "--chat-template"},
	{spellings: "--ssl-cert-file", same: "--tls-cert"},
	{spellings: "--ssl-key-file", same: "--tls-key"},
	{spellings: "--output-file", same: "--output"},
	{spellings: "--output-format", in: "imatrix", same: "--format"},
	{spellings: "--no-parse-special", same: "--no-special"},
	{spellings: "--no-nextn", same: "--no-mtp"},
}

// counterparts have a way in zq that is not just another name.
var counterparts = []habit{
	{spellings: "-ctk --cache-type-k -ctv --cache-type-v", advice: "use --kv-type, which is for keys and values"},
	{spellings: "-b -ub --ubatch-size", advice: "only serve has --batch-size, the tokens of prompts in one step"},
	{spellings: "-tb --threads-batch", advice: "use --threads, which is for prompts and answers"},
	{spellings: "-dev -mg --main-gpu", advice: "use --device, such as cpu or cuda:1"},
	{spellings: "-ts --tensor-split", advice: "use --device-map, which gives each GPU its number of blocks"},
	{spellings: "-ncmoe --n-cpu-moe", advice: "use --cpu-moe, which is for all blocks"},
	{spellings: "--list-devices", advice: `use "zq info --devices"`},
	{spellings: "-fit --fit -fitt -fitc -fitp --fit-*", advice: "--device auto and --cpu-offload fit a model to a GPU"},
	{spellings: "-cl --cache-list", advice: `use "zq list"`},
	{spellings: "--completion-bash", advice: `use "zq completion bash"`},
	{spellings: "--offline", advice: "set HF_HUB_OFFLINE=1"},
	{spellings: "-hft --hf-token", advice: "set HF_TOKEN, which other users cannot see"},
	{spellings: "-hff --hf-file -mu --model-url --remote", advice: "name the model as OWNER/NAME, or OWNER/NAME:FILE"},
	{spellings: "--lora-scaled", advice: "use --lora FILE:SCALE"},
	{spellings: "--lora-init-without-apply", advice: "use --lora NAME=FILE with serve, and ask for that model"},
	{spellings: "--control-vector --control-vector-scaled", advice: "use --steer FILE and --steer-scale"},
	{spellings: "--positive-file --negative-file", advice: "use --toward and --away with steer"},
	{spellings: "--override-kv", advice: `write the key into a file with "zq edit --set KEY=VALUE"`},
	{spellings: "--rope-scale --rope-freq-scale", advice: "use --rope-scaling KIND:FACTOR with serve"},
	{spellings: "--log-disable", advice: "use --quiet"},
	{spellings: "--log-file", advice: "send standard error to the file"},
	{spellings: "--check-tensors", advice: "use --check with eval"},

	{spellings: "-f --file -bf --binary-file", in: "run", advice: `use "-p -", with the file on standard input`},
	{spellings: "-f --file -p --prompt", in: "tokenize", advice: "give the text on standard input"},
	{spellings: "-p --prompt -bf --binary-file", in: "eval imatrix", advice: "give a file of text with -f"},
	{spellings: "-sysf --system-prompt-file", advice: "give the text itself with --system"},
	{spellings: "-st --single-turn", advice: "give the turn with -p"},
	{spellings: "-cnv --conversation -i --interactive -if --interactive-first", advice: "run chats unless -p is given"},
	{spellings: "-mli --multiline-input", advice: `in run, paste the lines, or end each with \`},
	{spellings: "--reasoning-format", in: "run", advice: "use --raw-reasoning to leave reasoning in the answer"},
	{spellings: "--embd-output-format", advice: "use --json"},
	{spellings: "--prompt-cache --prompt-cache-* --slot-save-path", advice: "use --kv-disk-dir with serve"},
	{spellings: "--spec-type -lcs -lcd --lookup-cache-*", advice: "use --draft, or with serve --lookup"},
	{spellings: "-hfd -hfrd --hf-repo-draft --spec-draft-hf", advice: "use --draft OWNER/NAME with serve"},

	{spellings: "-n", in: "serve mcp", advice: "each request has its own max_tokens"},
	{spellings: "-to", advice: "use --timeout with a unit, such as 600s"},
	{spellings: "--api-key-file", advice: "set ZQ_API_KEY"},
	{spellings: "--cors-origins", advice: "use --allow-origin with serve"},
	{spellings: "-cram --cache-ram --kv-unified-per-slot", advice: "use --kv-memory and --ctx with serve"},
	{spellings: "--models-max --models-memory-margin", advice: "use --memory with serve"},
	{spellings: "--mcp-servers-*", advice: "use --enable-mcp and --mcp-config with serve"},
	{
		spellings: "--samplers --sampler-seq --sampling-seq --ignore-eos --top-nsigma --top-n-sigma --xtc-* " +
			"--dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker " +
			"--adaptive-* --dynatemp-* --mirostat* -l --logit-bias --grammar --grammar-file -j --json-schema -jf " +
			"--json-schema-file -r --reverse-prompt -sp --special --chat-template-kwargs -rea --reasoning " +
			"--reasoning-format --reasoning-effort --reasoning-budget* --sse-ping-interval --prefill-assistant",
		advice: "zq has no such flag, but a request to serve has a field for it: see docs/requests.md",
	},

	{spellings: "--kl-divergence --kl-divergence-base", advice: "use --base MODEL with eval, or --base FILE"},
	{spellings: "--save-all-logits", advice: "use --save-base with eval"},
	{spellings: "--hellaswag --winogrande --multiple-choice", advice: "use --task FILE with eval"},
	{spellings: "--hellaswag-tasks --winogrande-tasks --multiple-choice-tasks", advice: "use --items with eval"},
	{spellings: "--in-file", advice: `use "zq imatrix --merge FILE..."`},
	{spellings: "--chunk --from-chunk", advice: "use --shard I/N with imatrix"},
	{spellings: "-o --output -oe --output-err", in: "bench", advice: "use --format"},
	{spellings: "-npp -ntg -npl -pg", advice: "use -p, -n, -d and --streams with bench"},
	{spellings: "--merge", in: "split", advice: `use "zq merge"`},
	{spellings: "--leave-output-tensor", advice: "give the head's present type with --output-tensor-type"},
	{spellings: "--max-buffer-size", advice: "use --memory with quantize"},
	{spellings: "--model-name", advice: "use --set general.name=NAME"},
	{spellings: "--split-max-tensors", advice: `use --split-max-size, or afterwards "zq split"`},
}

// strangers have none.
var strangers = []habit{
	{spellings: "-n -p -f -o -bf --binary-file", advice: "this command has no such flag"},
	{
		spellings: "--jinja -cb --cont-batching --cache-prompt --cache-reuse -kvu --kv-unified --metrics --props " +
			"--slots --ui --webui --embedding --embeddings -embd --rerank --reranking --no-context-shift --repack " +
			"--no-display-prompt --no-escape --no-warmup --show-timings --process-output --parse-special --no-ppl " +
			"--ids --stdin --split --progress --mmproj-auto --no-mmproj-offload --models-autoload -kvo --kv-offload",
		advice: "zq always does that, so leave it out",
	},
	{
		spellings: "--audio --video* --media-* --tts-*",
		advice:    "zq has no such flag, since it writes only text, and reads only text and the images that it is sent",
	},
	{
		spellings: "-mm -mmu -mmdev --mmproj-* --no-mmproj-auto --image-* --mtmd-*",
		advice:    "zq's flags for images are --mmproj FILE, --no-mmproj and --image-max-tokens N",
	},
	{
		spellings: "" +
			// Processors, memory and devices.
			"-C -Cr -Cb -Crb --cpu-mask* --cpu-range* --cpu-strict* --prio* --poll* --numa --mlock --mmap --no-mmap " +
			"-lm --load-mode -lzm --lazy-mode -nr --no-repack --no-host -rpc --rpc -ot --override-tensor* " +
			"--cpu-moe-* --n-cpu-moe-* -ncffn --n-cpu-ffn --moe-cache-* -nkvo --no-kv-offload --op-offload " +
			"-nopo --no-op-offload --warmup --ple --shard -dr --docker-repo -bs --backend-sampling " +
			// The context and its cache.
			"--keep --swa-* -ctxcp --ctx-checkpoints -cms --checkpoint-min-step -no-kvu --no-kv-unified " +
			"--cache-idle-slots --no-cache-idle-slots --context-shift --no-cache-prompt -nocb --no-cont-batching " +
			"-sps --slot-prompt-similarity --rope-freq-base --yarn-* -gan -gaw --grp-attn-* " +
			"--control-vector-layer-range --pooling --attention --embd-* --cls-separator " +
			// Prompts, templates and what is printed.
			"--verbose-prompt --display-prompt -co --color --perf --no-perf --no-show-timings -e --escape -ptc " +
			"--print-token-count --in-prefix* --in-suffix --spm-infill --simple-io --no-jinja --reasoning-preserve " +
			"--no-reasoning-preserve --skip-chat-parsing --no-skip-chat-parsing --no-prefill-assistant -v --verbose " +
			"-lv --verbosity --log-* --no-log-* --show-count " +
			// The server.
			"--server-base --tags --reuse-port --path --cors-* --no-cors-credentials --api-prefix --ui-* --webui-* " +
			"--no-ui* --no-webui* --tools --tools-runtime --allow-unauthenticated-tools -ag --agent -no-ag " +
			"--no-agent --connect* --threads-http --no-slots --models-preset --no-models-autoload " +
			"--sleep-idle-seconds --fim-qwen-* --gpt-oss-* --vision-gemma-* " +
			// Drafts.
			"--spec-* --no-spec-* --draft-min --draft-n-min --draft-p-* -td -tbd --threads-draft " +
			"--threads-batch-draft -Cd -Crd -Cbd -Crbd -ctkd -ctvd --cache-type-k-draft --cache-type-v-draft -otd " +
			"-cmoed -ncmoed -devd --device-draft -ngld --gpu-layers-draft --n-gpu-layers-draft --mtp --nextn " +
			"--dflash --eagle3 --dspark " +
			// Measuring, quantizing and converting.
			"--ppl --ppl-* -ofreq --output-frequency --output-format --save-frequency --show-statistics --delay " +
			"-pps -tgs -ns --sequences --include-weights --exclude-weights --prune-layers --no-tensor-first-split " +
			"--delete-splits --bigendian --disable-mistral-* --mistral-format --fp8-as-q8 --fuse-* --no-lazy " +
			"--no-ple --ple-only --print-supported-models --sentence-transformers-dense-modules --target-model-dir " +
			"--use-temp-file --vocab-only --pca-* " +
			// Its other programs.
			"--context-file --chunk-size --chunk-separator --junk --pos --diffusion-* -lr -lr-min --learning-rate* " +
			"-decay-epochs -wd --weight-decay -val-split --val-split -epochs --epochs -opt --optimizer --save-logits " +
			"--logits-output-dir --tensor-filter",
		advice: "zq has no such flag, so leave it out",
	},
}
