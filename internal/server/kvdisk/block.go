// Package kvdisk keeps pages of the KV cache on disk, as chained, content-addressed and checksummed blocks. Any
// number of processes may share a folder.
//
// A block lies in blocks/PARENT/DEPTH-KEY.kv, so the blocks that may follow one are the
// files of one folder, and no index is needed. Its time of modification is that of its last use.
package kvdisk

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
)

// Key names a run of tokens from the start of a sequence, under one model.
type Key [sha256.Size]byte

// Root returns the key of no tokens. identity must cover all that changes a page.
func Root(identity ...any) Key { return sha256.Sum256(fmt.Appendf(nil, "%#v", identity)) }

// Block describes one page.
type Block struct {
	Parent Key
	// Depth is the number of blocks before it.
	Depth  int
	Tokens []int32
	// Label names the model, for people.
	Label string
	// Snapshot says that it holds, in place of the page, a hybrid model's recurrent state after that page.
	Snapshot bool
	// Latent says that the page is of latent attention, and has each vector once. It is no part of the key.
	Latent bool
}

// Key returns the block's own key, a hash of its parent's key and its tokens.
func (b Block) Key() Key {
	data, _ := binary.Append(b.Parent[:], binary.LittleEndian, b.Tokens) // they have a fixed size
	if b.Snapshot {
		data = append(data, snapshotVersion)
	}
	return sha256.Sum256(data)
}

const (
	magic = "zqkv"
	// A page is still written as version 1, which all releases read. Version 2 differs only in being a snapshot,
	// and version 3 in being Latent.
	pageVersion, snapshotVersion, latentVersion = 1, 2, 3

	maxTokens, maxLabel = 1 << 12, 1 << 8
)

// header is followed by the tokens, the label and the page. All is little-endian.
type header struct {
	Magic   [4]byte
	Version uint32
	// Checksum is the CRC-32C of the file, with 0 in this place.
	Checksum, Depth, Tokens, LabelBytes uint32
	PageBytes                           uint64
	Parent                              Key
}

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errDamaged = errors.New("the block is damaged")
	errNewer   = errors.New("the block is of a later release of zq")
	// ErrDoubled says that the file of a Latent block is of an earlier release, which stored each vector twice.
	// It loads as a block that is not Latent.
	ErrDoubled = errors.New("the block has its latent vectors twice")
)

// front returns all of the file but the page.
func (b Block) front(pageBytes int, checksum uint32) []byte {
	label := b.Label[:min(len(b.Label), maxLabel)]
	var data bytes.Buffer
	h := header{
		Magic: [4]byte([]byte(magic)), Version: pageVersion, Checksum: checksum, Parent: b.Parent,
		Depth: uint32(b.Depth), Tokens: uint32(len(b.Tokens)), LabelBytes: uint32(len(label)),
		PageBytes: uint64(pageBytes),
	}
	if b.Snapshot {
		h.Version = snapshotVersion
	} else if b.Latent {
		h.Version = latentVersion
	}
	for _, part := range []any{h, b.Tokens, []byte(label)} {
		_ = binary.Write(&data, binary.LittleEndian, part) // each has a fixed size
	}
	return data.Bytes()
}

func (b Block) checksum(page []byte) uint32 {
	return crc32.Update(crc32.Checksum(b.front(len(page), 0), castagnoli), castagnoli, page)
}

func readFront(in io.Reader) (b Block, h header, err error) {
	switch err := binary.Read(in, binary.LittleEndian, &h); {
	case err != nil || string(h.Magic[:]) != magic:
		return b, h, errDamaged
	case h.Version > latentVersion && h.Version < 1<<7: // any larger is a flipped bit
		return b, h, errNewer
	case h.Version < pageVersion || h.Version > latentVersion ||
		h.Tokens == 0 || h.Tokens > maxTokens || h.LabelBytes > maxLabel:
		return b, h, errDamaged
	}
	b = Block{Parent: h.Parent, Depth: int(h.Depth), Tokens: make([]int32, h.Tokens)}
	b.Snapshot, b.Latent = h.Version == snapshotVersion, h.Version == latentVersion
	label := make([]byte, h.LabelBytes)
	if binary.Read(in, binary.LittleEndian, b.Tokens) != nil || binary.Read(in, binary.LittleEndian, label) != nil {
		return b, h, errDamaged
	}
	b.Label = string(label)
	return b, h, nil
}

// readWhole reads a block's page, which must be of the given size.
func readWhole(in io.Reader, want Block, page []byte) error {
	b, h, err := readFront(in)
	if err != nil {
		return err
	}
	if want.Latent && h.Version == pageVersion {
		return ErrDoubled
	}
	_, err = io.ReadFull(in, page)
	if err != nil || h.PageBytes != uint64(len(page)) || b.Key() != want.Key() || b.checksum(page) != h.Checksum {
		return errDamaged
	}
	return nil
}
