package serve

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"io"
	"net/http"
	"strings"
)

var (
	//go:embed page.html
	pageHTML string
	//go:embed page.js
	pageScript string
)

// servePage writes the chat page, in which no script but its own can run.
func servePage(w http.ResponseWriter, _ *http.Request) {
	sum := sha256.Sum256([]byte(pageScript))
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", "default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'; "+
		"script-src 'sha256-"+base64.StdEncoding.EncodeToString(sum[:])+"'")
	_, _ = io.WriteString(w, strings.Replace(pageHTML, "<script></script>", "<script>"+pageScript+"</script>", 1)) // the client may have gone
}
