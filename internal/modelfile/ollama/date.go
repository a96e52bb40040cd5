package ollama

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

// probeDate is one that no template has in its own text.
var probeDate = time.Date(2093, time.November, 27, 0, 0, 0, 0, time.UTC)

const monthVariable = "$month"

// dateBlanks spell the date in the layouts that templates use. Ollama has it only as YYYY-MM-DD.
func dateBlanks() (blanks []blank) {
	fields := strings.NewReplacer(
		"2006", "{{ slice currentDate 0 4 }}", "01", "{{ slice currentDate 5 7 }}", "02", "{{ slice currentDate 8 }}",
		"January", "{{ "+monthVariable+" }}", "Jan", "{{ slice "+monthVariable+" 0 3 }}")
	layouts := []string{"2006-01-02", "02 January 2006", "02 Jan 2006", "January 02, 2006", "Jan 02, 2006"}
	for _, layout := range layouts {
		blanks = append(blanks, blank{regexp.MustCompile(probeDate.Format(layout)), fields.Replace(layout)})
	}
	return blanks
}

// nameMonth returns the actions that set monthVariable.
func nameMonth() string {
	code := "{{ " + monthVariable + ` := "" }}{{ with slice currentDate 5 7 }}`
	for month := time.January; month <= time.December; month++ {
		code += fmt.Sprintf("{{- if eq . \"%02d\" }}{{ %s = %q }}{{ end }}\n", int(month), monthVariable, month)
	}
	return code + "{{- end }}"
}
