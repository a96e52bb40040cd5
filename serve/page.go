package serve

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync"
)

//go:embed page
var pageFiles embed.FS

// chatPage is one document, so that it needs no further routes, and works under any prefix of a proxy.
// Its policy lets only its own scripts and styles apply, and lets no script turn text into markup.
var chatPage = sync.OnceValues(func() (html, policy string) {
	html = readPageFile("index.html")
	html, styles := inline(html, `<link rel="stylesheet" href="(.+)">`, "style")
	html, scripts := inline(html, `<script src="(.+)"></script>`, "script")
	return html, strings.Join([]string{
		"default-src 'none'", "connect-src 'self'", "img-src data:", "style-src " + styles, "script-src " + scripts,
		"base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'", "require-trusted-types-for 'script'",
	}, "; ")
})

// inline replaces each reference to a file with an element that holds it. It also returns the
// hashes of those files, as sources of a content security policy.
func inline(html, reference, tag string) (inlined, sources string) {
	var hashes []string
	pattern := regexp.MustCompile(reference)
	inlined = pattern.ReplaceAllStringFunc(html, func(match string) string {
		content := readPageFile(pattern.FindStringSubmatch(match)[1])
		sum := sha256.Sum256([]byte(content))
		hashes = append(hashes, "'sha256-"+base64.StdEncoding.EncodeToString(sum[:])+"'")
		return fmt.Sprintf("<%s>%s</%[1]s>", tag, content)
	})
	return inlined, strings.Join(hashes, " ")
}

func readPageFile(name string) string {
	data, err := pageFiles.ReadFile("page/" + name)
	if err != nil {
		panic(err) // the files are part of the program
	}
	// A browser hashes the text with plain line feeds, whichever a checkout has.
	return strings.ReplaceAll(string(data), "\r\n", "\n")
}

func servePage(w http.ResponseWriter, _ *http.Request) {
	html, policy := chatPage()
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", policy)
	w.Header().Set("Cache-Control", "no-cache")
	_, _ = io.WriteString(w, html) // the client may have gone
}
