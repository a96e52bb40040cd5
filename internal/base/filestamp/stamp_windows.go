package filestamp

import (
	"os"
	"unsafe"

	"golang.org/x/sys/windows"
)

// basicInfo is FILE_BASIC_INFO, whose times are in units of 100 ns.
type basicInfo struct {
	created, accessed, written, changed int64
	attributes, _                       uint32
}

// OfOpen returns the stamp of an open file.
func OfOpen(file *os.File) (Stamp, error) {
	var s windows.ByHandleFileInformation
	var basic basicInfo
	handle := windows.Handle(file.Fd())
	err := windows.GetFileInformationByHandle(handle, &s)
	if err == nil {
		buffer := (*byte)(unsafe.Pointer(&basic))
		err = windows.GetFileInformationByHandleEx(handle, windows.FileBasicInfo, buffer, uint32(unsafe.Sizeof(basic)))
	}
	if err != nil {
		return Stamp{}, &os.PathError{Op: "stat", Path: file.Name(), Err: err}
	}
	return Stamp{
		Device:   uint64(s.VolumeSerialNumber),
		Inode:    uint64(s.FileIndexHigh)<<32 | uint64(s.FileIndexLow),
		Size:     int64(s.FileSizeHigh)<<32 | int64(s.FileSizeLow),
		Modified: basic.written, Altered: basic.changed, Links: uint64(s.NumberOfLinks), Mode: basic.attributes,
	}, nil
}
