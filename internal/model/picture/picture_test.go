package picture

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"image"
	"image/color"
	"image/jpeg"
	"image/png"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

// corner is 3 × 2 pixels, each as grey as its number.
func corner() image.Image {
	return &image.Gray{Pix: []uint8{1, 2, 3, 4, 5, 6}, Stride: 3, Rect: image.Rect(0, 0, 3, 2)}
}

func asPNG(t testing.TB, m image.Image) []byte {
	var data bytes.Buffer
	testenv.Must(t, png.Encode(&data, m))
	return data.Bytes()
}

func chunk(kind string, content []byte) []byte {
	data := append(binary.BigEndian.AppendUint32(nil, uint32(len(content))), kind...)
	data = append(data, content...)
	return binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(data[4:]))
}

// afterHeader is where a PNG's second chunk begins.
const afterHeader = 33

func turned(t testing.TB, orientation byte) []byte {
	exif := []byte{'I', 'I', 42, 0, 8, 0, 0, 0, 1, 0, 0x12, 1, 3, 0, 1, 0, 0, 0, orientation, 0, 0, 0}
	return slices.Insert(asPNG(t, corner()), afterHeader, chunk("eXIf", exif)...)
}

func TestAPhoneHeldUprightGivesAnUprightPicture(t *testing.T) {
	file, err := Open(turned(t, 6))
	testenv.Must(t, err)
	p, err := file.Decode()
	testenv.Must(t, err)
	if file.Size != (Size{2, 3}) || !slices.Equal(p.Planes[1], []uint8{4, 1, 5, 2, 6, 3}) {
		t.Errorf("it is %v, with the pixels %v", file.Size, p.Planes[1])
	}
}

func TestWhatIsTransparentIsWhite(t *testing.T) {
	m := image.NewNRGBA(image.Rect(0, 0, 2, 1))
	m.Set(1, 0, color.NRGBA{A: 255})
	file, err := Open(asPNG(t, m))
	testenv.Must(t, err)
	p, err := file.Decode()
	testenv.Must(t, err)
	if !slices.Equal(p.Planes[0], []uint8{255, 0}) {
		t.Errorf("the pixels are %v", p.Planes[0])
	}
}

func TestBadImagesAreRefusedByTheirHeaders(t *testing.T) {
	sized := func(width, height uint32) []byte {
		header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, width), height)
		return slices.Concat(asPNG(t, corner())[:8], chunk("IHDR", append(header, 8, 0, 0, 0, 0)))
	}
	for want, data := range map[string][]byte{
		"has 9000 × 9000 pixels": sized(9000, 9000),
		"has 1 × 20000 pixels":   sized(1, 20000),
		"looks like image/gif":   []byte("GIF89a\x01\x00\x01\x00"),
		"looks like text/html":   []byte("<html>404</html>"),
		"png image cannot be":    asPNG(t, corner())[:20],
	} {
		_, err := Open(data)
		testenv.WantError(t, err, want)
	}
}

func TestResizingKeepsAPlainColour(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		side := rapid.IntRange(1, 70)
		p := New(Size{side.Draw(t, "width"), side.Draw(t, "height")})
		level := rapid.Uint8().Draw(t, "level")
		p.Planes[0] = slices.Repeat([]uint8{level}, len(p.Planes[0]))
		size := Size{side.Draw(t, "to width"), side.Draw(t, "to height")}
		for _, filter := range []Filter{Bilinear, Bicubic, Lanczos} {
			got := p.Resize(size, filter).Planes[0]
			if !slices.Equal(got, slices.Repeat([]uint8{level}, size.Width*size.Height)) {
				t.Fatalf("the level %d becomes %v", level, got)
			}
		}
	})
}

func FuzzDecode(f *testing.F) {
	var lossy bytes.Buffer
	testenv.Must(f, jpeg.Encode(&lossy, image.NewRGBA(image.Rect(0, 0, 3, 1)), nil))
	f.Add(lossy.Bytes())
	f.Add(turned(f, 7))
	f.Add([]byte("RIFF\x1a\x00\x00\x00WEBPVP8L\x0d\x00\x00\x00" +
		"\x2f\x00\x00\x00\x10\x07\x10\x11\x11\x88\x88\xfe\x07\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		file, err := Open(data)
		if err != nil || file.Width*file.Height > 1<<16 {
			return
		}
		p, err := file.Decode()
		if err == nil && (p.Size != file.Size || len(p.Planes[2]) != p.Width*p.Height) {
			t.Errorf("a file of %v gives a picture of %v", file.Size, p.Size)
		}
	})
}
