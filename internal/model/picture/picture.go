// Package picture decodes and resizes images as the vision towers' training did.
package picture

import (
	"bytes"
	"errors"
	"fmt"
	"image"
	"image/color"
	"image/draw"
	_ "image/jpeg" // these register the formats
	_ "image/png"
	"io"
	"net/http"
	"os"

	_ "golang.org/x/image/webp" // registers the format
)

// The limits of an image, which are checked before it is decoded.
const (
	MaxBytes  = 64 << 20
	MaxPixels = 1 << 26
	MaxSide   = 1 << 14
)

// Size is in pixels.
type Size struct{ Width, Height int }

// Picture has the planes of red, green and blue, each row by row.
type Picture struct {
	Size
	Planes [3][]uint8
}

// File is an encoded image that lies within the limits.
type File struct {
	Data []byte
	// Size is that of the upright image.
	Size
	path        string // if it came from disk
	format      string
	orientation orientation
}

// ReadFile is Open for a file on disk.
func ReadFile(path string) (*File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // it was only read
	data, err := io.ReadAll(io.LimitReader(file, MaxBytes+1))
	if err != nil {
		return nil, err
	}
	opened, err := Open(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	opened.path = path
	return opened, nil
}

// Open reads the header of a PNG, JPEG or WebP file.
func Open(data []byte) (*File, error) {
	if len(data) > MaxBytes {
		return nil, fmt.Errorf("the image is past the limit of %d MiB: make it smaller", MaxBytes>>20)
	}
	config, format, err := image.DecodeConfig(bytes.NewReader(data))
	switch {
	case errors.Is(err, image.ErrFormat) || err == nil && exifFinders[format] == nil:
		return nil, fmt.Errorf("the image is no PNG, JPEG or WebP file, but looks like %s: save it as one of those",
			http.DetectContentType(data))
	case err != nil:
		return nil, undecodable(format, err)
	case min(config.Width, config.Height) < 1:
		return nil, undecodable(format, errors.New("it has no pixels"))
	case max(config.Width, config.Height) > MaxSide || config.Width*config.Height > MaxPixels:
		return nil, fmt.Errorf("the image has %d × %d pixels, and the limits are %d on a side and %d in all: "+
			"make it smaller", config.Width, config.Height, MaxSide, MaxPixels)
	}
	f := &File{Data: data, format: format, orientation: orientationIn(exifFinders[format](data))}
	f.Size = f.orientation.size(Size{config.Width, config.Height})
	return f, nil
}

// ErrUndecodable is wrapped by the error for a damaged image.
var ErrUndecodable = errors.New("cannot be decoded")

func undecodable(format string, err error) error {
	return fmt.Errorf("the %s image %w (%w): save it again, as a still image", format, ErrUndecodable, err)
}

// Decode returns the upright image. What is transparent is laid on white.
func (f *File) Decode() (*Picture, error) {
	p, err := f.decode()
	if err != nil && f.path != "" {
		err = fmt.Errorf("%s: %w", f.path, err)
	}
	return p, err
}

func (f *File) decode() (*Picture, error) {
	decoded, _, err := image.Decode(bytes.NewReader(f.Data))
	if err != nil {
		return nil, undecodable(f.format, err)
	}
	if size := decoded.Bounds().Size(); f.orientation.size(Size{size.X, size.Y}) != f.Size {
		return nil, undecodable(f.format, errors.New("its headers disagree on its size"))
	}
	var p *Picture
	switch m := decoded.(type) {
	case *image.YCbCr:
		p = fromYCbCr(m, f.format == "webp")
	case *image.NYCbCrA:
		p = fromYCbCr(&m.YCbCr, true)
		p.layOnWhite(m.A, m.AStride)
	default:
		p = fromAny(m)
	}
	return f.orientation.apply(p), nil
}

// New returns a black picture.
func New(size Size) *Picture {
	p := &Picture{Size: size}
	for c := range p.Planes {
		p.Planes[c] = make([]uint8, size.Width*size.Height)
	}
	return p
}

func fromAny(m image.Image) *Picture {
	bounds := m.Bounds()
	p := New(Size{bounds.Dx(), bounds.Dy()})
	line := image.NewRGBA(image.Rect(0, 0, p.Width, 1))
	for y := range p.Height {
		draw.Draw(line, line.Rect, image.White, image.Point{}, draw.Src)
		draw.Draw(line, line.Rect, m, bounds.Min.Add(image.Pt(0, y)), draw.Over)
		for x := range p.Width {
			for c, plane := range p.Planes {
				plane[y*p.Width+x] = line.Pix[4*x+c]
			}
		}
	}
	return p
}

// fromYCbCr interpolates the chroma, as libjpeg and libwebp do and package image does not.
// WebP's values have the limited range of video.
func fromYCbCr(m *image.YCbCr, limited bool) *Picture {
	p := New(Size{m.Rect.Dx(), m.Rect.Dy()})
	across, down := 1, 1
	for across < p.Width && m.COffset(across, 0) == 0 {
		across++
	}
	for down < p.Height && m.COffset(0, down) == 0 {
		down++
	}
	small := Size{(p.Width + across - 1) / across, (p.Height + down - 1) / down}
	large := Size{small.Width * across, small.Height * down}
	blue, red := Bilinear.plane(m.Cb, m.CStride, small, large), Bilinear.plane(m.Cr, m.CStride, small, large)
	for y := range p.Height {
		for x := range p.Width {
			luma, cb, cr := m.Y[y*m.YStride+x], blue[y*large.Width+x], red[y*large.Width+x]
			if limited {
				luma, cb, cr = stretch(luma, 16, 0, 219), stretch(cb, 128, 128, 224), stretch(cr, 128, 128, 224)
			}
			at := y*p.Width + x
			p.Planes[0][at], p.Planes[1][at], p.Planes[2][at] = color.YCbCrToRGB(luma, cb, cr)
		}
	}
	return p
}

// stretch widens a range of some steps to 255, and moves one of its values to another.
func stretch(value uint8, from, to, steps int) uint8 {
	return clamp(((int(value)-from)*255 + to*steps + steps/2) / steps)
}

func clamp(value int) uint8 { return uint8(min(max(value, 0), 255)) }

func (p *Picture) layOnWhite(alpha []uint8, stride int) {
	for _, plane := range p.Planes {
		for at, value := range plane {
			opacity := int(alpha[at/p.Width*stride+at%p.Width])
			plane[at] = uint8((int(value)*opacity + 255*(255-opacity) + 127) / 255)
		}
	}
}

// Crop returns a copy of the part of some size whose top left pixel is given.
func (p *Picture) Crop(left, top int, size Size) *Picture {
	part := New(size)
	for c, plane := range p.Planes {
		for y := range size.Height {
			copy(part.Planes[c][y*size.Width:][:size.Width], plane[(top+y)*p.Width+left:])
		}
	}
	return part
}
