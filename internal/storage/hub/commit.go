package hub

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
)

const (
	// sampleBytes is how much of a file the hub looks at, to tell text from what belongs in LFS.
	sampleBytes = 512
	// filesPerQuestion is the hub's limit.
	filesPerQuestion = 256
)

func (o *outgoing) start(length int64) ([]byte, error) {
	return io.ReadAll(&section{file: o, end: min(length, o.Size), progress: func(int64) {}})
}

// askModes learns which files the hub wants in LFS.
func (p *pusher) askModes(ctx context.Context, files []*outgoing) error {
	var asked []map[string]any
	for _, file := range files {
		sample, err := file.start(sampleBytes)
		if err != nil {
			return err
		}
		asked = append(asked, map[string]any{"path": file.Name, "size": file.Size, "sample": sample})
	}
	type mode struct {
		Path, UploadMode string
		ShouldIgnore     bool
	}
	var answer struct{ Files []mode }
	r := withJSON(http.MethodPost, p.apiURL("preupload", p.id.revision), map[string]any{"files": asked})
	if _, err := p.write(ctx, "the files", r, &answer); err != nil {
		return err
	}
	for _, file := range files {
		i := slices.IndexFunc(answer.Files, func(m mode) bool { return m.Path == file.Name })
		switch {
		case i < 0:
			return p.malformed(file.Name)
		case answer.Files[i].ShouldIgnore:
			return fmt.Errorf("the .gitignore of %s keeps out %s: take it off that list", p.id, file.Name)
		case answer.Files[i].UploadMode == "lfs":
			file.large = file.Size > 0 // storage takes no empty file
		case answer.Files[i].UploadMode != "regular" || file.Size > maxPlainBytes:
			return p.malformed(file.Name)
		}
	}
	return nil
}

// sendAll stores the large files, and returns the names of all whose content travels: the small ones do in the commit.
func (p *pusher) sendAll(ctx context.Context, files []*outgoing) (sent []string, err error) {
	for some := range slices.Chunk(files, filesPerQuestion) {
		if err := p.askModes(ctx, some); err != nil {
			return nil, err
		}
	}
	var large []*outgoing
	var total int64
	for _, file := range files {
		if file.large {
			large, total = append(large, file), total+file.Size
		} else {
			sent = append(sent, file.Name)
		}
	}
	p.meter.begin("uploading to "+p.id.String(), total)
	for _, file := range large {
		stored, err := p.store(ctx, file)
		if err != nil {
			return nil, err
		}
		if stored {
			sent = append(sent, file.Name)
		} else {
			p.progress.Notef("the hub has the content of %s already", file.Name)
		}
		p.meter.finishFile(file.Size)
	}
	return sent, nil
}

// commitLines returns the body of a commit: a header, and then a line of JSON for each change.
func (p *pusher) commitLines(changed []*outgoing, removed []string) ([]byte, error) {
	var body bytes.Buffer
	add := func(key string, value map[string]any) {
		_ = json.NewEncoder(&body).Encode(map[string]any{"key": key, "value": value}) // it is plain data
	}
	add("header", map[string]any{"summary": p.Message, "description": "", "parentCommit": p.head.Commit})
	for _, file := range changed {
		if file.large {
			add("lfsFile", map[string]any{"path": file.Name, "algo": "sha256", "oid": file.SHA256, "size": file.Size})
			continue
		}
		content, err := file.start(file.Size)
		if err != nil {
			return nil, err
		}
		add("file", map[string]any{"path": file.Name, "encoding": "base64", "content": content})
	}
	for _, name := range removed {
		add("deletedFile", map[string]any{"path": name})
	}
	return body.Bytes(), nil
}

// commit names its parent, so that it can be sent again safely, and replaces nothing that came meanwhile.
// It succeeds once the hub lists each file with its checksum.
func (p *pusher) commit(ctx context.Context, changed []*outgoing, removed []string) error {
	body, err := p.commitLines(changed, removed)
	if err != nil {
		return err
	}
	// An upload can take hours, in which someone may have made the repository public.
	now, err := p.resolve(ctx)
	if err != nil {
		return err
	}
	p.head.Private = now.Private
	if err := p.checkTarget(ctx); err != nil {
		return err
	}
	r := withData(http.MethodPost, p.apiURL("commit", p.id.revision), "application/x-ndjson", body)
	_, refused := p.write(ctx, "the commit", r, nil)
	if refused != nil && !isRefusal(refused, http.StatusPreconditionFailed) {
		return refused
	}
	if err := p.look(ctx); err != nil {
		return err
	}
	var wrong []string
	for _, file := range p.missing() {
		wrong = append(wrong, file.Name)
	}
	for _, name := range removed {
		if _, stays := p.remote[name]; stays {
			wrong = append(wrong, name)
		}
	}
	switch {
	case wrong == nil: // if the parent was refused, an attempt whose answer was lost had made the commit
		return nil
	case refused != nil:
		return refused
	}
	return fmt.Errorf("%s took the commit, but does not list %s as it should: push again", p.site(), quoteNames(wrong))
}
