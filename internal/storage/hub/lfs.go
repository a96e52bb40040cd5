package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
)

const (
	lfsMediaType = "application/vnd.git-lfs+json"
	// partsAtOnce is for one file. Files go one after another, so that a stop loses at most one's parts.
	partsAtOnce = 5
	// maxGrants is how often a file's signed addresses are asked for, since they expire.
	maxGrants = 3
)

// lfsObject is a file in Git LFS's batch API, with the hub's answer: no actions if it has the content.
type lfsObject struct {
	OID     string `json:"oid"`
	Size    int64  `json:"size"`
	Actions *struct {
		Upload, Verify *lfsAction
	} `json:"actions,omitempty"`
	Error *struct{ Message string } `json:"error,omitempty"`
}

// lfsAction is an address. For a file in parts, Header has chunk_size and an address under each
// part's number, and Href takes the list of parts at the end.
type lfsAction struct {
	Href   string
	Header map[string]any
}

func withLFS(address string, value any) request {
	r := withJSON(http.MethodPost, address, value)
	r.header = http.Header{"Content-Type": {lfsMediaType}, "Accept": {lfsMediaType}}
	return r
}

// store puts a file's content into the hub's storage, and reports false if it was there already.
func (p *pusher) store(ctx context.Context, file *outgoing) (sent bool, err error) {
	for grants := 1; ; grants++ {
		object, err := p.grant(ctx, file)
		if err != nil || object.Actions == nil || object.Actions.Upload == nil {
			return false, err
		}
		err = p.transfer(ctx, file, object.Actions.Upload)
		if isRefusal(err, http.StatusForbidden) && grants < maxGrants {
			p.progress.Notef("asking for new addresses, as these may have expired: %v", err)
			continue
		}
		if err != nil || object.Actions.Verify == nil {
			return true, err
		}
		address, err := p.named(object.Actions.Verify.Href)
		if err != nil {
			return true, err
		}
		r := withJSON(http.MethodPost, address, lfsObject{OID: file.SHA256, Size: file.Size})
		_, err = p.write(ctx, "to confirm "+file.Name, r, nil)
		return true, err
	}
}

// grant asks where a file is to go. It comes just before the file's turn, so that the addresses are fresh.
func (p *pusher) grant(ctx context.Context, file *outgoing) (lfsObject, error) {
	r := withLFS(fmt.Sprintf("%s/%s.git/info/lfs/objects/batch", p.endpoint, p.id.name), map[string]any{
		"operation": "upload", "transfers": []string{"basic", "multipart"}, "hash_algo": "sha256",
		"objects": []lfsObject{{OID: file.SHA256, Size: file.Size}}, "ref": map[string]string{"name": p.id.revision},
	})
	var answer struct{ Objects []lfsObject }
	if _, err := p.write(ctx, file.Name, r, &answer); err != nil {
		return lfsObject{}, err
	}
	if len(answer.Objects) != 1 || answer.Objects[0].OID != file.SHA256 {
		return lfsObject{}, p.malformed(file.Name)
	}
	if refused := answer.Objects[0].Error; refused != nil {
		return lfsObject{}, fmt.Errorf("%s refused %s (%s): if it is too large, release it with --split-max-size",
			p.site(), file.Name, p.quote(refused.Message))
	}
	return answer.Objects[0], nil
}

func (p *pusher) malformed(what string) error {
	return fmt.Errorf("%s gave a malformed answer about %s: check HF_ENDPOINT", p.site(), what)
}

// named checks an address from the hub. A mirror passes on those of the public hub, which it stands for.
func (p *pusher) named(address string) (string, error) {
	if path, public := strings.CutPrefix(address, defaultEndpoint+"/"); public {
		address = p.endpoint.String() + "/" + path
	}
	parsed, err := url.Parse(address)
	if err != nil || parsed.Host == "" {
		return "", p.malformed("its storage")
	}
	if !p.isAsSafe(parsed) {
		return "", fmt.Errorf("%s names storage at %q without https, so nothing is sent there: check HF_ENDPOINT",
			p.site(), parsed.Host)
	}
	return address, nil
}

func (p *pusher) transfer(ctx context.Context, file *outgoing, action *lfsAction) error {
	address, err := p.named(action.Href)
	if err != nil {
		return err
	}
	p.meter.beginFile()
	if action.Header["chunk_size"] == nil {
		_, err := p.put(ctx, file, address, 0, file.Size)
		return err
	}
	partBytes, addresses, err := p.parts(file, action.Header)
	if err != nil {
		return err
	}
	type part struct {
		Number int    `json:"partNumber"`
		ETag   string `json:"etag"`
	}
	parts := make([]part, len(addresses))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(partsAtOnce)
	for i, address := range addresses {
		group.Go(func() (err error) {
			start := int64(i) * partBytes
			parts[i].Number = i + 1
			parts[i].ETag, err = p.put(groupCtx, file, address, start, min(start+partBytes, file.Size))
			if err == nil && parts[i].ETag == "" {
				return errors.New("the hub's storage gave no ETag for a part of " + file.Name + ": check HTTPS_PROXY")
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	r := withLFS(address, map[string]any{"oid": file.SHA256, "parts": parts})
	r.signed = true
	_, err = p.write(ctx, "to join the parts of "+file.Name, r, nil)
	return err
}

// parts returns the length of a part, and the parts' addresses in their order.
func (p *pusher) parts(file *outgoing, header map[string]any) (partBytes int64, addresses []string, err error) {
	size, err := strconv.ParseFloat(fmt.Sprint(header["chunk_size"]), 64) // it is a string or a number
	if err != nil || !(size >= 1 && size <= maxFileBytes) {
		return 0, nil, p.malformed("the parts of " + file.Name)
	}
	partBytes = int64(size)
	byNumber := map[int]string{} // the numbers may have leading zeros
	for key, value := range header {
		if number, err := strconv.Atoi(key); err == nil {
			byNumber[number], _ = value.(string)
		}
	}
	if int64(len(byNumber)) != (file.Size+partBytes-1)/partBytes {
		return 0, nil, p.malformed("the parts of " + file.Name)
	}
	for number := 1; number <= len(byNumber); number++ {
		address, err := p.named(byNumber[number])
		if err != nil {
			return 0, nil, err
		}
		addresses = append(addresses, address)
	}
	return partBytes, addresses, nil
}

// put sends the bytes of a file from start, and before end, and returns the storage's tag for them.
func (p *pusher) put(ctx context.Context, file *outgoing, address string, start, end int64) (string, error) {
	r := request{method: http.MethodPut, address: address, signed: true, length: end - start}
	r.body = func() io.Reader {
		return &section{file: file, at: start, end: end, progress: func(at int64) { p.meter.part(start, at-start) }}
	}
	header, err := p.write(ctx, file.Name, r, nil)
	return header.Get("ETag"), err
}
