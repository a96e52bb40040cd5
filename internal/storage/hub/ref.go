package hub

import (
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/job"
)

const uriScheme = "hf://"

var (
	publicHosts = []string{"huggingface.co", "www.huggingface.co", "hf.co"}
	// otherSections are the first segments of the hub's addresses that name no owner of models.
	otherSections = []string{"datasets", "spaces", "kernels", "buckets", "collections", "papers", "docs", "blog"}
	// fileViews are the pages whose address goes on with a revision and a path.
	fileViews = []string{"tree", "blob", "resolve", "raw", "blame"}
	// slashedRevision matches the revisions that an address spells with bare slashes.
	slashedRevision = regexp.MustCompile(`^refs/(pr/\d+|convert/[\w.-]+)`)
)

// Ref is what a user named on the hub.
type Ref struct {
	// ID is OWNER/NAME or OWNER/NAME@REVISION.
	ID string
	// Tag selects a GGUF model by its type, folder or file. It may be "".
	Tag string
}

// ParseRef reads an id with an optional tag, or the address of a model's page or of a GGUF file
// in it. An address only names the model: requests go to the endpoint of the settings.
func ParseRef(text string, settings job.Hub) (Ref, error) {
	var ref Ref
	ref.ID, ref.Tag = cutTag(text)
	if IsAddress(text, settings) {
		var err error
		ref, err = parseAddress(text, settings)
		if err != nil {
			return Ref{}, err
		}
	}
	if strings.IndexAny(ref.Tag, `/\`) == 0 {
		return Ref{}, fmt.Errorf("%q is a path on a drive, and not a hub id", text)
	}
	_, err := parseID(ref.ID)
	return ref, err
}

// cutTag parts OWNER/NAME:TAG[@REVISION] or OWNER/NAME@REVISION:TAG into an id and a tag, which may be "".
func cutTag(ref string) (id, tag string) {
	id, tag, _ = strings.Cut(ref, ":")
	if tag, revision, pinned := strings.Cut(tag, "@"); pinned {
		return id + "@" + revision, tag
	}
	return id, tag
}

// IsAddress reports whether text is written as a web address or an hf:// URI, and so is no path.
func IsAddress(text string, settings job.Hub) bool {
	first, _, hasPath := strings.Cut(strings.ToLower(text), "/")
	if slices.Contains([]string{"http:", "https:", "hf:"}, first) {
		return true
	}
	// A host without a dot or a port could be an owner's name.
	host := strings.ToLower(endpointOf(settings).Host)
	return hasPath && (slices.Contains(publicHosts, first) || first == host && strings.ContainsAny(host, ".:"))
}

// endpointOf is empty for the public hub, and for a malformed address, which newClient reports.
func endpointOf(settings job.Hub) *url.URL {
	endpoint, err := url.Parse(strings.TrimRight(strings.TrimSpace(settings.Endpoint), "/"))
	if err != nil {
		return &url.URL{}
	}
	return endpoint
}

func parseAddress(text string, settings job.Hub) (Ref, error) {
	if body, isURI := strings.CutPrefix(text, uriScheme); isURI {
		return parseLocation(strings.Trim(body, "/"), "")
	}
	if !strings.Contains(text, "://") {
		text = "//" + text
	}
	address, err := url.Parse(text)
	if err != nil {
		// The address is not repeated, as it may hold a password.
		return Ref{}, fmt.Errorf("the model's address is malformed: write it as %s/OWNER/NAME", defaultEndpoint)
	}
	path, endpoint := address.EscapedPath(), endpointOf(settings)
	switch {
	case address.Host != "" && strings.EqualFold(address.Host, endpoint.Host):
		path = strings.TrimPrefix(path, endpoint.EscapedPath()+"/")
	case !slices.Contains(publicHosts, strings.ToLower(address.Hostname())):
		return Ref{}, fmt.Errorf("%.80q is not the hub: "+
			"download the model and name the file, or set HF_ENDPOINT to that site",
			address.Host)
	}
	// A model's page shows one of its GGUF files under this parameter.
	return parseLocation(strings.Trim(path, "/"), address.Query().Get("show_file_info"), fileViews...)
}

// parseLocation reads OWNER/NAME[@REVISION][/PATH] of a URI, or with views OWNER/NAME[/VIEW/REVISION[/PATH]] of a page.
func parseLocation(location, file string, views ...string) (Ref, error) {
	owner, rest, _ := strings.Cut(strings.TrimPrefix(location, "models/"), "/")
	name, path, _ := strings.Cut(rest, "/")
	if name == "" || slices.Contains(otherSections, owner) {
		return Ref{}, fmt.Errorf("%.200q is not the address of a model: that has the form hf.co/OWNER/NAME", location)
	}
	var ref Ref
	ref.ID, ref.Tag = cutTag(owner + "/" + name)
	id, revision, _ := strings.Cut(ref.ID, "@")
	if revision != "" {
		revision, path = cutRevision(revision + "/" + path)
	} else if views != nil && path != "" {
		view, after, _ := strings.Cut(path, "/")
		if !slices.Contains(views, view) {
			return Ref{}, fmt.Errorf("the page %.80q of %.200s names no files: give the model's own page", view, id)
		}
		revision, path = cutRevision(after)
	}
	revision, err := url.PathUnescape(revision)
	if err == nil && views != nil {
		path, err = url.PathUnescape(path)
	}
	if err != nil {
		return Ref{}, fmt.Errorf("the address of %.200s is malformed: %w", id, err)
	}
	ref.ID = id
	if revision != "" {
		ref.ID += "@" + revision
	}
	return ref.withPath(path, file)
}

func cutRevision(text string) (revision, path string) {
	if revision := slashedRevision.FindString(text); revision != "" {
		return revision, strings.TrimPrefix(text[len(revision):], "/")
	}
	revision, path, _ = strings.Cut(text, "/")
	return revision, path
}

// withPath makes a tag of the last path that is given. Any file but a GGUF is refused, because zq
// chooses a checkpoint's files itself, and might read others than the one that was named.
func (r Ref) withPath(paths ...string) (Ref, error) {
	for _, path := range paths {
		if path == "" {
			continue
		}
		if !ggufSuffix.MatchString(path) && typeOf(path) == "" {
			return Ref{}, fmt.Errorf("%.200q is no GGUF file or folder of one: name the whole model, as %.200s",
				path, r.ID)
		}
		r.Tag = path
	}
	return r, nil
}
