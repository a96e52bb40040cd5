package scheduler

import (
	"context"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/server/kvdisk"
)

// PageTokens is how many positions of a sequence a page holds.
const PageTokens = matmul.PagePositions

// Engine is all that the scheduler knows of a model. It must be batch invariant: a row of logits depends only
// on the session's root and on the tokens up to that row, and never on the other steps, on how the tokens were
// cut into steps, or on which session computed a page.
//
// The scheduler calls an engine and its sessions from one goroutine at a time.
type Engine interface {
	// Vocabulary is the length of a row of logits.
	Vocabulary() int
	// Root names all that the state of a sequence of some length depends on, besides its tokens. Pages pass only
	// between sequences of one root, and a sequence whose root changes as it grows starts again.
	Root(tokens int) kvdisk.Key
	// Paged reports whether pages and State together hold all that a session knows. If not, the scheduler
	// shares no page.
	Paged() bool
	// TakesBackSteps is false, as for a recurrent model in llama.cpp, if no session may be truncated.
	// The scheduler then drafts no token.
	TakesBackSteps() bool
	// StateBytes is the size of a session's State, which is 0 but in a hybrid.
	StateBytes() int
	// NewPage returns a page of zeros.
	NewPage() Page
	// NewSession starts an empty sequence under Root(tokens).
	NewSession(tokens int) Session
	// Step adds tokens to different sessions, which may be those of the model's variants, and fills logits with the
	// wanted rows in order. It writes to pages only at the positions of the new tokens. After an error the
	// sessions are fit only for Tokens, Seal, Replace and Clear, and their earlier positions are unharmed.
	Step(ctx context.Context, steps []Step, logits []float32) error
	// Each runs some tasks on the engine's threads, which are idle between steps, and waits for them.
	Each(count int, task func(index int))
}

// Step is tokens to add to a session.
type Step struct {
	Session Session
	Tokens  []int32
	// Wanted is the number of last tokens whose logits are needed.
	Wanted int
}

// Session is the state of one sequence. The scheduler lends it all its pages.
type Session interface {
	// Tokens returns those that it has seen.
	Tokens() []int32
	// Add gives it the next page, before any step reaches that. Other sessions may have a full page too.
	Add(Page)
	// State is the recurrent state after its tokens. The scheduler reads it, and may fill it before Assume.
	// It is nil if the engine has lost it.
	State() []byte
	// Guess appends to the token that comes next at most count more, by the model's MTP head.
	Guess(tokens []int32, count int) ([]int32, error)
	// Assume says that the pages already hold these tokens. It comes once, before the first step.
	Assume(tokens []int32)
	// Truncate forgets all but so many tokens, and goes back only into the last step, all of which was Wanted.
	Truncate(tokens int)
	// Seal makes a page complete up to the session's last token. The session then writes to it no more.
	Seal(depth int)
	// Replace puts a sealed page with the same contents in the place of one of its own.
	Replace(depth int, p Page)
	// Clear ends the session.
	Clear()
}

// Page is the state of PageTokens positions. Save and Load are called from other goroutines, on a page that no
// step is writing to.
type Page interface {
	// Set makes it a copy of another page, or for nil zeros.
	Set(from Page)
	// Save gives write its bytes, and Load has read fill them. After an error in Load it needs a Set.
	Save(write func([]byte) error) error
	Load(read func([]byte) error) error
}

// LatentPage is a Page that may be of latent attention, whose vectors earlier releases saved twice.
type LatentPage interface {
	Page
	Latent() bool
	// LoadDoubled is Load for the bytes of such a release.
	LoadDoubled(read func([]byte) error) error
}

// Drafter is a session of a small model that guesses tokens. It keeps its own state.
type Drafter interface {
	// Next returns the logits of the token after a sequence.
	Next(ctx context.Context, sequence []int32) ([]float32, error)
	Clear()
}
