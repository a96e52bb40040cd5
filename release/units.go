package release

import (
	"fmt"
	"strconv"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/simd"
)

// units lists the work that is left for other machines.
func (r *run) units() *Work {
	w := &Work{Shards: [][]string{}}
	for _, own := range r.recipes {
		w.Types = append(w.Types, own.Name)
	}
	for shard := 1; r.computesMatrix() && shard <= r.Shards; shard++ {
		if r.readShard(shard) != nil {
			continue
		}
		arguments := []string{
			"imatrix", "--model=" + r.Model, "--output=" + r.shardPath(shard),
			fmt.Sprintf("--shard=%d/%d", shard, r.Shards), "--chunks=" + strconv.Itoa(r.Chunks),
			"--kernels=" + simd.Current().String(), "--expect-kernels=" + r.manifest.Kernels,
		}
		arguments = append(arguments, gpu.Flags(r.Settings)...)
		for _, flag := range [][2]string{
			{"file", r.Calibration}, {"tokenizer-pre", r.TokenizerPre},
			{"models-path", r.ModelsDir}, {"cache-dir", r.Hub.CacheDir},
			{"mmproj", r.MMProj}, {"subfolder", r.Subfolder},
		} {
			if flag[1] != "" {
				arguments = append(arguments, "--"+flag[0]+"="+flag[1])
			}
		}
		if r.ImageMaxTokens != 0 {
			arguments = append(arguments, "--image-max-tokens="+strconv.Itoa(r.ImageMaxTokens))
		}
		if r.NoMMProj {
			arguments = append(arguments, "--no-mmproj")
		}
		if r.NoMTP {
			arguments = append(arguments, "--no-mtp")
		}
		if r.OnlyMTP {
			arguments = append(arguments, "--only-mtp")
		}
		for _, adapter := range r.Adapters {
			flag := fmt.Sprintf("--lora=%s:%g", adapter.Path, adapter.Scale)
			if adapter.Delta {
				flag = "--delta=" + adapter.Path
			}
			arguments = append(arguments, flag)
		}
		w.Shards = append(w.Shards, arguments)
	}
	return w
}
