package main

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"
)

// valueRules replaces kong's readers of values, which take 010 for eight, and which
// let a script's unset variable pass unnoticed.
func valueRules() []kong.Option {
	return []kong.Option{
		// Such values as -1 and "- item" are allowed; checkText refuses what is a flag.
		kong.WithHyphenPrefixedParameters(true),
		kong.KindMapper(reflect.Int, kong.MapperFunc(decodeInteger)),
		kong.KindMapper(reflect.Uint64, kong.MapperFunc(decodeInteger)),
		kong.KindMapper(reflect.String, kong.MapperFunc(decodeText)),
		kong.TypeMapper(reflect.TypeFor[[]string](), kong.MapperFunc(decodeTexts)),
	}
}

var errNoValue = errors.New("its value is missing")

func decodeInteger(c *kong.DecodeContext, target reflect.Value) error {
	token := c.Scan.Pop()
	if token.IsEOL() {
		return errNoValue
	}
	text := strings.TrimSpace(fmt.Sprint(token.Value))
	if target.CanUint() {
		n, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			return fmt.Errorf("%q is not a whole number from 0 to 2^64-1", text)
		}
		target.SetUint(n)
		return nil
	}
	n, err := parseInteger(text)
	target.SetInt(int64(n))
	return err
}

func parseInteger(text string) (int, error) {
	n, err := strconv.Atoi(strings.TrimSpace(text))
	if errors.Is(err, strconv.ErrRange) {
		return 0, fmt.Errorf("%s is too large", text)
	} else if err != nil {
		return 0, fmt.Errorf("%q is not a whole number", text)
	}
	return n, nil
}

func decodeText(c *kong.DecodeContext, target reflect.Value) error {
	text, err := checkText(c.Value, c.Scan.Pop())
	target.SetString(text)
	return err
}

// decodeTexts adds to a list: one value of a repeated flag, an array from the
// settings file, or a run of arguments.
func decodeTexts(c *kong.DecodeContext, target reflect.Value) error {
	var tokens []kong.Token
	if c.Value.Flag == nil {
		tokens = c.Scan.PopWhile(kong.Token.IsValue)
	} else {
		tokens = []kong.Token{c.Scan.Pop()}
		if list, ok := tokens[0].Value.([]any); ok {
			tokens = nil
			for _, item := range list {
				tokens = append(tokens, kong.Token{Type: kong.FlagValueToken, Value: item})
			}
		}
	}
	for _, token := range tokens {
		text, err := checkText(c.Value, token)
		if err != nil {
			return err
		}
		target.Set(reflect.Append(target, reflect.ValueOf(text)))
	}
	return nil
}

// commaList splits the values of a repeated flag at their commas.
func commaList(values []string) []string {
	return strings.FieldsFunc(strings.Join(values, ","), func(r rune) bool { return r == ',' })
}

// threadCounts is one number, or for bench several.
type threadCounts struct{ list []int }

// Decode is called by kong.
func (t *threadCounts) Decode(c *kong.DecodeContext) error {
	token := c.Scan.Pop()
	if token.IsEOL() {
		return errNoValue
	}
	t.list = nil
	for item := range strings.SplitSeq(fmt.Sprint(token.Value), ",") {
		count, err := parseInteger(item)
		if err != nil {
			return err
		}
		t.list = append(t.list, count)
	}
	return nil
}

// acceptedSwitch is a flag that may stand alone, or be followed by a word such as "on".
type acceptedSwitch bool

// IsBool tells kong's help that no value is needed.
func (acceptedSwitch) IsBool() bool { return true }

// Decode is called by kong.
func (*acceptedSwitch) Decode(c *kong.DecodeContext) error {
	token := c.Scan.Peek()
	word := strings.ToLower(fmt.Sprint(token.Value))
	if slices.Contains([]string{"on", "off", "auto", "true", "false", "1", "0"}, word) {
		c.Scan.Pop()
	} else if token.Type == kong.FlagValueToken {
		return fmt.Errorf("%q is not on, off or auto", token.Value)
	}
	return nil
}

// byteCount is a size with an optional unit: K, M, G and T are powers of 1000, and
// KiB to TiB powers of 1024.
type byteCount int64

var sizeSpelling = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?$`)

// Decode is called by kong.
func (b *byteCount) Decode(c *kong.DecodeContext) error {
	token := c.Scan.Pop()
	if token.IsEOL() {
		return errNoValue
	}
	text := strings.TrimSpace(fmt.Sprint(token.Value))
	var size float64
	if parts := sizeSpelling.FindStringSubmatch(strings.ToUpper(text)); parts != nil {
		size, _ = strconv.ParseFloat(parts[1], 64) // too large is infinite
		if parts[2] != "" {
			base := map[string]float64{"": 1000, "I": 1024}[parts[3]]
			size *= math.Pow(base, float64(strings.Index(" KMGT", parts[2])))
		}
	}
	if !(size >= 1 && size <= 1<<53) {
		return fmt.Errorf("%q is not a size such as 500000000, 500M or 1.5GiB", text)
	}
	*b = byteCount(math.Round(size))
	return nil
}

var flagSpelling = regexp.MustCompile(`^(-[a-z]|--[a-z][a-z-]*(=.*)?)$`)

// checkText refuses an empty value, and the next flag in place of a value, unless
// the tag allow names them.
func checkText(of *kong.Value, token kong.Token) (string, error) {
	text, isText := token.Value.(string)
	allowed := of.Tag.Get("allow")
	switch {
	case token.IsEOL():
		return "", errNoValue
	case !isText:
		return "", fmt.Errorf("%v is not one text in quotes", token.Value)
	case text == "" && allowed != "empty":
		return "", errors.New("its value is empty: give one, or leave it out")
	case of.Flag != nil && token.Type == kong.UntypedToken && allowed != "flags" && flagSpelling.MatchString(text):
		return "", fmt.Errorf("%w before %s: if that is the value, write --%s=%[2]s", errNoValue, text, of.Name)
	}
	return text, nil
}
