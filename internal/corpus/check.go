package corpus

import (
	"fmt"
	"os"
)

// Check says at once whether a path could be a text, so that a mistyped name does
// not cost a download. "" stands for a built-in text.
func Check(path string) error {
	if path == "" {
		return nil
	}
	info, err := os.Stat(path)
	if err != nil {
		return fmt.Errorf("cannot read the text: %w: check the path", err)
	}
	if info.IsDir() {
		return fmt.Errorf("%s is a folder: give one file of text", path)
	}
	return nil
}
