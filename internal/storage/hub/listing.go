package hub

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
)

const (
	maxAnswerBytes = 32 << 20 // one API answer, or one cached listing
	maxPages       = 200
	maxFiles       = 100_000
	maxFileBytes   = 1 << 44 // keeps the sum over a listing inside an int64
)

// entry describes one file. Its JSON is that of huggingface_hub's cached listings.
type entry struct {
	Size    int64  `json:"size"` // -1 for a file known only from a snapshot folder
	BlobID  string `json:"blob_id"`
	SHA256  string `json:"lfs_sha256,omitempty"`
	LFSSize *int64 `json:"lfs_size,omitempty"`
	XetHash string `json:"xet_hash,omitempty"`
}

// listing maps the slash-separated names of a commit's files to their entries.
type listing map[string]entry

// checksum is that of the content, and also the name of its blob.
func (e entry) checksum() string {
	if e.SHA256 != "" {
		return e.SHA256
	}
	return e.BlobID
}

// check refuses an entry that could name a path outside the model's folder.
func (e entry) check(name string) error {
	switch {
	case !storable(name):
		return fmt.Errorf("the name %.200q is not that of a file inside the model's folder", name)
	case e.Size < 0 || e.Size > maxFileBytes:
		return fmt.Errorf("%q has the impossible size %d", name, e.Size)
	case !sha256Pattern.MatchString(e.SHA256) && (e.SHA256 != "" || !sha1Pattern.MatchString(e.BlobID)):
		return fmt.Errorf("%q has the malformed checksum %.80q", name, e.checksum())
	}
	return nil
}

// revision is what the hub says of a branch, a tag or a commit.
type revision struct {
	Commit  string `json:"sha"`
	Private bool   `json:"private"`
}

// resolve asks which commit the revision names.
func (c *client) resolve(ctx context.Context) (answer revision, err error) {
	if _, err := c.getJSON(ctx, c.apiURL("revision", c.id.revision), &answer); err != nil {
		return revision{}, err
	}
	if !sha1Pattern.MatchString(answer.Commit) {
		return revision{}, fmt.Errorf("%s gave the malformed commit %s for %s: check HF_ENDPOINT",
			c.site(), c.quote(answer.Commit), c.id)
	}
	return answer, nil
}

// treeItem is a row of the hub's listing.
type treeItem struct {
	Type, Path, OID, XetHash string
	Size                     int64
	LFS                      *struct {
		OID  string
		Size int64
	}
}

// list fetches every page of a commit's listing.
func (c *client) list(ctx context.Context, commit string) (listing, error) {
	files := listing{}
	query := "recursive=true"
	for range maxPages {
		var items []treeItem
		header, err := c.getJSON(ctx, c.apiURL("tree", commit)+"?"+query, &items)
		if err != nil {
			return nil, err
		}
		if err := c.addItems(files, items); err != nil {
			return nil, err
		}
		if len(files) > maxFiles {
			break
		}
		query = nextQuery(header)
		if query == "" {
			return files, nil
		}
	}
	return nil, fmt.Errorf("the listing of %s has more than %d files or %d pages: "+
		"download the model to a folder and name that",
		c.id, maxFiles, maxPages)
}

func (c *client) addItems(files listing, items []treeItem) error {
	for _, item := range items {
		if item.Type != "file" {
			continue
		}
		e := entry{Size: item.Size, BlobID: item.OID}
		if item.LFS != nil {
			// The hub lists a gated model to anyone, with stars for its checksums.
			if strings.HasPrefix(item.LFS.OID, "*") {
				return c.gatedError()
			}
			e.Size, e.LFSSize, e.SHA256 = item.LFS.Size, &item.LFS.Size, item.LFS.OID
			if sha256Pattern.MatchString(item.XetHash) {
				e.XetHash = item.XetHash
			}
		}
		if err := e.check(item.Path); err != nil {
			return fmt.Errorf("refusing the listing of %s from %s: %w", c.id, c.site(), err)
		}
		files[item.Path] = e
	}
	return nil
}

var nextLinkPattern = regexp.MustCompile(`<([^>]*)>\s*;\s*rel="?next\b`)

// nextQuery is the query of the next page, or "". The rest of the link is ignored:
// mirrors pass on links to the public hub, which must not get their token.
func nextQuery(header http.Header) string {
	match := nextLinkPattern.FindStringSubmatch(strings.Join(header.Values("Link"), ","))
	if match == nil {
		return ""
	}
	link, err := url.Parse(match[1])
	if err != nil {
		return ""
	}
	return link.RawQuery
}

func (c *client) getJSON(ctx context.Context, address string, v any) (header http.Header, err error) {
	var data []byte
	err = c.retry(ctx, func() error {
		response, err := c.get(ctx, address, "")
		if err != nil {
			return err
		}
		defer closeQuietly(response.Body)
		header = response.Header
		data, err = io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes+1))
		return err
	})
	if err != nil {
		return nil, err
	}
	return header, c.decodeAnswer(data, v)
}

func (c *client) decodeAnswer(data []byte, v any) error {
	if len(data) > maxAnswerBytes {
		return fmt.Errorf("%s describes %s in more than %d MiB: check HF_ENDPOINT",
			c.site(), c.id, maxAnswerBytes>>20)
	}
	if err := json.Unmarshal(data, v); err != nil {
		return fmt.Errorf("%s does not answer like a model hub (%w): "+
			"check HF_ENDPOINT, and whether the network wants a login", c.site(), err)
	}
	return nil
}
