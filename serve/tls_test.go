package serve

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestKeyPairMayBeSavedByWindows(t *testing.T) {
	public, private, err := ed25519.GenerateKey(nil)
	testenv.Must(t, err)
	blank := new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, blank, blank, public, private)
	testenv.Must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	testenv.Must(t, err)
	marked := append([]byte("\ufeff"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})...)
	encoder := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder()
	wide, err := encoder.Bytes(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
	testenv.Must(t, err)
	certificatePath, keyPath := filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")
	testenv.Must(t, os.WriteFile(certificatePath, marked, 0o600))
	testenv.Must(t, os.WriteFile(keyPath, wide, 0o600))

	pair, err := loadKeyPair(certificatePath, keyPath)
	testenv.Must(t, err)
	if !bytes.Equal(pair.Certificate[0], certificate) || !private.Equal(pair.PrivateKey) {
		t.Error("the pair is not the one that was saved")
	}
}
