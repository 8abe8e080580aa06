package disk

import (
	"os"

	"golang.org/x/sys/unix"
)

// startWriteBack keeps the closing Sync short. It is only a hint: that Sync reports any failure.
func startWriteBack(f *os.File, offset, length int64) {
	_ = unix.SyncFileRange(int(f.Fd()), offset, length, unix.SYNC_FILE_RANGE_WRITE)
}
