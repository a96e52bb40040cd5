package hub

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/job"
)

// ErrChecksum is wrapped by the error for an Upload that has other content than it says.
var ErrChecksum = errors.New("does not have its recorded checksum")

// Push is one commit to make.
type Push struct {
	// Repository is OWNER/NAME, with @BRANCH for another than main. It is made if need be.
	Repository string
	Files      []Upload
	Message    string
	// Public makes the repository public. Without it, nothing goes to one that is.
	Public bool
	// Prune removes the repository's other GGUF files.
	Prune bool
	// DryRun only finds what would change.
	DryRun bool
}

// Pushed says what a Push did, or under DryRun what it would do.
type Pushed struct {
	URL string
	// Commit has the files. Under DryRun it is the newest one, or "" if there is no repository.
	Commit string
	// Changed are the files that the repository lacked, and Sent those of them whose content the hub lacked too.
	Changed, Sent, Removed []string
}

type pusher struct {
	*client
	Push
	meter *uploadMeter
	files []*outgoing
	// head and remote describe the repository. head.Commit is "" if there is none.
	head   revision
	remote listing
}

// Run makes the commit. The hub keeps the content of large files from the moment that it has all of one,
// so a push that is made again after a stop needs no state of its own.
func (push Push) Run(ctx context.Context, settings job.Hub, progress job.Progress) (Pushed, error) {
	p, err := newPusher(push, settings, progress)
	if err != nil {
		return Pushed{}, err
	}
	if settings.LoginFile != "" && !settings.Anonymous {
		p.useLogin(ctx, login{settings.LoginFile})
	}
	return p.run(ctx)
}

func newPusher(push Push, settings job.Hub, progress job.Progress) (*pusher, error) {
	target, err := parseID(strings.TrimPrefix(push.Repository, "hf.co/"))
	if err != nil || !strings.Contains(target.name, "/") || target.pinned() {
		return nil, usageerr.Errorf("%q is no repository to push to: write OWNER/NAME or OWNER/NAME@BRANCH",
			push.Repository)
	}
	if settings.Offline {
		return nil, errors.New("offline mode is on: unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to push")
	}
	p := &pusher{Push: push, meter: &uploadMeter{meter: meter{progress: progress}}}
	p.client, err = newClient(target, settings, p.meter.send)
	return p, err
}

func (p *pusher) run(ctx context.Context) (Pushed, error) {
	if p.token == "" {
		return Pushed{}, fmt.Errorf("a push needs %s", p.tokenAdvice)
	}
	defer func() {
		for _, file := range p.files {
			file.close()
		}
	}()
	if err := p.look(ctx); err != nil && !errors.Is(err, ErrNotFound) {
		return Pushed{}, err
	}
	for _, step := range []func(context.Context) error{p.checkTarget, p.openFiles, p.checkCard, p.create} {
		if err := step(ctx); err != nil {
			return Pushed{}, err
		}
	}
	result := Pushed{URL: p.site() + "/" + p.id.name}
	changed := p.missing()
	for _, file := range changed {
		result.Changed = append(result.Changed, file.Name)
	}
	result.Removed = p.stale()
	if !p.Prune && result.Removed != nil {
		p.progress.Warnf("%s also has %s, of which the card says nothing: --prune removes such files",
			p.id, quoteNames(result.Removed))
		result.Removed = nil
	}
	var err error
	if !p.DryRun {
		result.Sent, err = p.publish(ctx, changed, result.Removed)
	}
	result.Commit = p.head.Commit
	return result, err
}

// look reads the repository's newest commit.
func (p *pusher) look(ctx context.Context) (err error) {
	head, err := p.resolve(ctx)
	if err != nil {
		return err
	}
	p.head = head
	p.remote, err = p.list(ctx, head.Commit)
	return err
}

// checkTarget sees that nothing becomes public that was not meant to.
func (p *pusher) checkTarget(context.Context) error {
	switch {
	case p.head.Commit == "" && p.id.revision != "main":
		return fmt.Errorf("%s %w on %s, so it has no branch %q: check the spelling, or push to main",
			p.id.name, ErrNotFound, p.site(), p.id.revision)
	case p.head.Commit == "":
		return nil
	case !p.head.Private && !p.Public:
		return fmt.Errorf("%s is public, so nothing is sent: give --public, or make it private at %s/%[1]s/settings",
			p.id.name, p.site())
	case !p.head.Private || !p.Public:
		return nil
	}
	advice := fmt.Sprintf("push without --public, and if that is meant, change it at %s/%s/settings",
		p.site(), p.id.name)
	if p.id.revision != "main" {
		return fmt.Errorf("%s is private, and --public would show all its branches: %s", p.id.name, advice)
	}
	if others := p.others(); others != nil {
		return fmt.Errorf("%s is private, and --public would also show its %s: %s",
			p.id.name, quoteNames(others), advice)
	}
	return nil
}

// others returns the repository's files that are no part of the push, without the one that the hub puts there.
func (p *pusher) others() (names []string) {
	for _, name := range slices.Sorted(maps.Keys(p.remote)) {
		if name != ".gitattributes" && !slices.ContainsFunc(p.Files, func(u Upload) bool { return u.Name == name }) {
			names = append(names, name)
		}
	}
	return names
}

// stale returns the GGUF files among the others, or nil.
func (p *pusher) stale() (names []string) {
	for _, name := range p.others() {
		if strings.HasSuffix(name, ".gguf") {
			names = append(names, name)
		}
	}
	return names
}

// openFiles checks all content before any is sent. A large file that the repository has is not read.
func (p *pusher) openFiles(ctx context.Context) error {
	var total, done int64
	unread := slices.DeleteFunc(slices.Clone(p.Files), func(u Upload) bool {
		return p.remote[u.Name].SHA256 == u.SHA256
	})
	for _, u := range unread {
		total += u.Size
	}
	for _, u := range unread {
		file, err := openUpload(ctx, u, func(n int64) {
			done += n
			p.progress.Bytes("checking the files", min(done, total), total)
		})
		if err != nil {
			return err
		}
		p.files = append(p.files, file)
	}
	return nil
}

// missing returns the files that the repository lacks, or has with other content.
func (p *pusher) missing() []*outgoing {
	return slices.DeleteFunc(slices.Clone(p.files), func(file *outgoing) bool { return file.is(p.remote[file.Name]) })
}

// checkCard finds before the upload what would make the hub refuse the commit after it.
func (p *pusher) checkCard(ctx context.Context) error {
	const cardName = "README.md"
	for _, file := range p.missing() {
		if file.Name == cardName && file.Path == "" {
			card := map[string]string{"content": string(file.Data), "repoType": "model"}
			r := withJSON(http.MethodPost, p.endpoint.String()+"/api/validate-yaml", card)
			_, err := p.write(ctx, "the metadata of "+cardName, r, nil)
			return err
		}
	}
	return nil
}

func visibility(public bool) string {
	if public {
		return "public"
	}
	return "private"
}

// create makes the repository if there is none, and believes only what the hub then says of it.
func (p *pusher) create(ctx context.Context) error {
	if p.head.Commit != "" || p.DryRun {
		return nil
	}
	owner, name, _ := strings.Cut(p.id.name, "/")
	r := withJSON(http.MethodPost, p.endpoint.String()+"/api/repos/create",
		map[string]string{"organization": owner, "name": name, "type": "model", "visibility": visibility(p.Public)})
	_, err := p.write(ctx, "to make "+p.id.name, r, nil)
	if err != nil && !isRefusal(err, http.StatusConflict) { // an attempt whose answer was lost may have made it
		return err
	}
	if err := p.look(ctx); err != nil {
		return err
	}
	return p.checkTarget(ctx)
}

// publish commits what has changed, and returns the files whose content it had to send.
func (p *pusher) publish(ctx context.Context, changed []*outgoing, removed []string) (sent []string, err error) {
	if len(changed)+len(removed) > 0 {
		sent, err = p.sendAll(ctx, changed)
		if err != nil {
			return nil, err
		}
		if err := p.commit(ctx, changed, removed); err != nil {
			return nil, err
		}
	}
	if p.Public && p.head.Private {
		r := withJSON(http.MethodPut, fmt.Sprintf("%s/api/models/%s/settings", p.endpoint, p.id.name),
			map[string]string{"visibility": visibility(true)})
		_, err = p.write(ctx, "to make "+p.id.name+" public", r, nil)
	}
	return sent, err
}

// quoteNames lists the first few names.
func quoteNames(names []string) string {
	const shown = 8
	list := strings.Trim(fmt.Sprintf("%q", names[:min(len(names), shown)]), "[]")
	if len(names) > shown {
		list += fmt.Sprintf(" and %d more files", len(names)-shown)
	}
	return list
}
