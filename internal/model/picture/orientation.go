package picture

import (
	"bytes"
	"encoding/binary"
)

// orientation is Exif's, from 1 to 8. It says how the stored pixels are to be turned.
type orientation int

const (
	upright        orientation = 1
	orientationTag             = 0x112
	exifMark                   = "Exif\x00\x00"
)

// exifFinders return a file's Exif data, or nil. There is one for each format that is accepted.
var exifFinders = map[string]func(data []byte) []byte{"jpeg": exifInJPEG, "png": exifInPNG, "webp": exifInWebP}

// from returns what follows an offset, which may lie past the end.
func from(data []byte, offset int64) []byte { return data[min(offset, int64(len(data))):] }

func exifInJPEG(data []byte) []byte {
	const app1, startOfScan = 0xe1, 0xda
	for rest := from(data, 2); len(rest) >= 4 && rest[0] == 0xff && rest[1] != startOfScan; {
		switch {
		case rest[1] == 0xff: // padding
			rest = rest[1:]
		case rest[1] == app1 && bytes.HasPrefix(rest[4:], []byte(exifMark)):
			return rest[4:]
		default:
			rest = from(rest, 2+int64(binary.BigEndian.Uint16(rest[2:])))
		}
	}
	return nil
}

func exifInPNG(data []byte) []byte {
	for rest := from(data, 8); len(rest) >= 8; rest = from(rest, 12+int64(binary.BigEndian.Uint32(rest))) {
		if string(rest[4:8]) == "eXIf" {
			return rest[8:]
		}
	}
	return nil
}

func exifInWebP(data []byte) []byte {
	for rest := from(data, 12); len(rest) >= 8; rest = from(rest, (9+int64(binary.LittleEndian.Uint32(rest[4:])))&^1) {
		if string(rest[:4]) == "EXIF" {
			return rest[8:]
		}
	}
	return nil
}

// orientationIn takes damaged Exif data for none, as viewers do.
func orientationIn(exif []byte) orientation {
	tiff := bytes.TrimPrefix(exif, []byte(exifMark))
	if len(tiff) < 8 {
		return upright
	}
	var order binary.ByteOrder = binary.BigEndian
	if tiff[0] == 'I' {
		order = binary.LittleEndian
	}
	directory := from(tiff, int64(order.Uint32(tiff[4:])))
	if len(directory) < 2 {
		return upright
	}
	const entryBytes = 12
	for i := range min(int(order.Uint16(directory)), (len(directory)-2)/entryBytes) {
		entry := directory[2+i*entryBytes:]
		if value := order.Uint16(entry[8:]); order.Uint16(entry) == orientationTag && value >= 1 && value <= 8 {
			return orientation(value)
		}
	}
	return upright
}

func (o orientation) transposes() bool { return o >= 5 }

func (o orientation) size(stored Size) Size {
	if o.transposes() {
		return Size{stored.Height, stored.Width}
	}
	return stored
}

func (o orientation) apply(stored *Picture) *Picture {
	if o == upright {
		return stored
	}
	first, across, down := 0, 1, stored.Width
	if o == 2 || o == 3 || o == 7 || o == 8 {
		first, across = stored.Width-1, -across
	}
	if o == 3 || o == 4 || o == 6 || o == 7 {
		first, down = first+(stored.Height-1)*down, -down
	}
	if o.transposes() {
		across, down = down, across
	}
	p := New(o.size(stored.Size))
	for c, plane := range p.Planes {
		for y := range p.Height {
			for x := range p.Width {
				plane[y*p.Width+x] = stored.Planes[c][first+y*down+x*across]
			}
		}
	}
	return p
}
