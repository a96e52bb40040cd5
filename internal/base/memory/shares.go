package memory

// Shares divide the memory of a job that quantizes a block at a time. No result depends on them.
type Shares struct {
	// Activations is the most bytes for the residual streams, and again for the covariances of a group of experts.
	Activations int64
	// Weights is the most for the matrices of one model that are loaded at once, and again for the inputs
	// that a backward pass saves.
	Weights int64
}

// SharesOf divides a user's --memory, in which 0 means none was given. The shares above, for two models, take half.
// The rest is for a block's rounded bytes, the factors, the buffers of a pass, and garbage.
func SharesOf(total int64) Shares {
	if total == 0 {
		return Shares{Activations: 2e9, Weights: Limit() / 4}
	}
	eighth := max(1, total/8)
	return Shares{Activations: eighth, Weights: eighth}
}
