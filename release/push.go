package release

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/job"
)

// PushOptions says where a release goes. The hub's address and the token are in Settings.Hub.
type PushOptions struct {
	job.Settings
	// Folder holds a release.
	Folder string
	// Repository is OWNER/NAME, with @BRANCH for another than main. It is made if need be.
	Repository string
	// Message is the commit's; "" means "Upload with zq".
	Message string
	// Public makes the repository public. Without it, a new one is private, and nothing goes to one that is public.
	Public bool
	// Prune removes the repository's GGUF files that are no part of the release.
	Prune bool
	// DryRun checks the files and compares them with the repository, and changes nothing.
	DryRun bool
}

// PushResult says what was pushed, or in a dry run what would be.
type PushResult struct {
	URL string `json:"url"`
	// Commit is the one that has the release. In a dry run it is the newest, or "" without a repository.
	Commit  string       `json:"commit"`
	Private bool         `json:"private"`
	DryRun  bool         `json:"dry_run"`
	Files   []PushedFile `json:"files"`
	Removed []string     `json:"removed,omitempty"`
}

// PushedFile is one of the release's files.
type PushedFile struct {
	File
	// Changed says that the repository lacked it, and Sent that its content had to travel. After a push
	// that was stopped, the hub has the content of the large files that were finished.
	Changed bool `json:"changed"`
	Sent    bool `json:"sent"`
}

// Push uploads the files that a release's manifest lists, and no others, in one commit. If it is
// stopped, a second call sends no finished file again.
func Push(ctx context.Context, o PushOptions) (PushResult, error) {
	uploads, err := uploadsOf(o.Folder, o.Progress)
	if err != nil {
		return PushResult{}, err
	}
	pushed, err := hub.Push{
		Repository: o.Repository, Files: uploads, Message: cmp.Or(o.Message, "Upload with zq"),
		Public: o.Public, Prune: o.Prune, DryRun: o.DryRun,
	}.Run(ctx, o.Hub, o.Progress)
	if errors.Is(err, hub.ErrChecksum) {
		return PushResult{}, fmt.Errorf("%w: %s", err, changedAdvice)
	}
	if err != nil {
		return PushResult{}, err
	}
	result := PushResult{
		URL: pushed.URL, Commit: pushed.Commit, Private: !o.Public, DryRun: o.DryRun, Removed: pushed.Removed,
	}
	for _, u := range uploads {
		result.Files = append(result.Files, PushedFile{
			File:    File{Name: u.Name, Bytes: u.Size, SHA256: u.SHA256},
			Changed: slices.Contains(pushed.Changed, u.Name), Sent: slices.Contains(pushed.Sent, u.Name),
		})
	}
	return result, nil
}
