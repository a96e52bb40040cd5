package schema

import (
	"strings"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
)

// The parts of the formats. Each is the common ground of its standard and of the validators that are much in use: there
// is no year 0, leap second, quoted mailbox or host that a browser would refuse.
const (
	leapYear = `(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)`
	date     = `((?!0000)\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|` +
		leapYear + `-02-29)`
	clock = `([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?`
	zone  = `(Z|[+-]([01]\d|2[0-3]):[0-5]\d)`

	durationTime = `T(\d{1,6}H(\d{1,6}M(\d{1,8}S)?)?|\d{1,6}M(\d{1,8}S)?|\d{1,8}S)`
	durationDate = `(\d{1,6}D|\d{1,6}M(\d{1,6}D)?|\d{1,4}Y(\d{1,6}M(\d{1,6}D)?)?)`
	duration     = `P(` + durationDate + `(` + durationTime + `)?|` + durationTime + `|\d{1,6}W)`

	hex   = `[0-9a-fA-F]`
	octet = `(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`
	ipv4  = octet + `(\.` + octet + `){3}`
	group = hex + `{1,4}`
	ipv6  = `((` + group + `:){7}` + group + `|::ffff:` + ipv4 +
		`|(?=:*(` + hex + `+(:+|(?![0-9a-fA-F:]))){0,7}(?![0-9a-fA-F:]))` +
		`(` + group + `(:` + group + `){0,6})?::(` + group + `(:` + group + `){0,6})?)`
	ipv4Prefix = `/(3[0-2]|[12]?\d)`
	ipv6Prefix = `/(12[0-8]|1[01]\d|[1-9]?\d)`

	label    = `[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*`
	host     = `(` + label + `\.)*[a-zA-Z][a-zA-Z0-9]*(-[a-zA-Z0-9]+)*`
	reserved = `(?i:arpa|invalid|local|localhost|onion|test)`
	mailbox  = `[\w+'-]*[\w+-](\.[\w+'-]*[\w+-])*`
	email    = `(?=[^@]{1,64}@.{1,63}$)` + mailbox + `@(` + label + `\.)+(?!` + reserved + `>?$)[a-zA-Z]{2,}`

	pathChar  = `([\w.~!$&'()*+,;=:@-]|%` + hex + hex + `)`
	uriEnd    = `(\?(` + pathChar + `|[/?])*)?(#(` + pathChar + `|[/?])*)?`
	path      = `(/` + pathChar + `*)*`
	port      = `(:([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?`
	authority = `([\w.~-]+(:[\w.~-]+)?@)?(` + host + `|` + ipv4 + `)` + port
	webURI    = `https?://` + authority + path + uriEnd
	uri       = `((?!file:)[a-z][a-z0-9+.-]{0,31}://` + authority + path + `|file://(/` + pathChar + `+)+|` +
		`(data|geo|mailto|news|sms|tag|tel|urn):` + pathChar + `+` + path + `)` + uriEnd
	uriReference = `(` + uri + `|/?([\w.~-]+` + path + `)?` + uriEnd + `)`
	jsonPointer  = `(/([^~/]|~[01])*)*`

	base64 = `([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/][AQgw]==|[a-zA-Z0-9+/]{2}[AEIMQUYcgkosw048]=)?`
)

func uuid(version, variant string) string {
	return hex + `{8}-` + hex + `{4}-` + version + hex + `{3}-` + variant + hex + `{3}-` + hex + `{12}`
}

// format has a pattern of the strings that zq writes, and one that every valid string matches.
type format struct{ narrow, wide string }

// formats are those that are held. Any other is only a note, as the specification has it.
var formats = func() map[string]format {
	const address = `[0-9a-fA-F:.]*:.*`
	all := map[string]format{
		"date":                  {date, `\d{4}-\d\d-\d\d`},
		"time":                  {clock + zone, `\d\d:\d\d.*`},
		"date-time":             {date + `T` + clock + zone, `\d{4}-\d\d-\d\d.\d\d:\d\d.*`},
		"duration":              {duration, `[+-]?P.*`},
		"email":                 {email, `.*@.*`},
		"name-email":            {`[a-zA-Z]{1,30}( [a-zA-Z]{1,30}){0,7} <` + email + `>`, `.*@.*`},
		"hostname":              {`(?=.{1,63}$)` + host, `[^@:/ ]+`},
		"ipv4":                  {ipv4, `\d+(\.\d+){3}`},
		"ipv6":                  {ipv6, address},
		"ipvanyaddress":         {ipv4 + `|` + ipv6, `.*`},
		"ipv4interface":         {ipv4 + `(` + ipv4Prefix + `)?`, `.*`},
		"ipv6interface":         {ipv6 + `(` + ipv6Prefix + `)?`, `.*`},
		"ipvanyinterface":       {ipv4 + `(` + ipv4Prefix + `)?|` + ipv6 + `(` + ipv6Prefix + `)?`, `.*`},
		"uri":                   {uri, `[a-zA-Z][a-zA-Z0-9+.-]*:.*`},
		"uri-reference":         {uriReference, `.*`},
		"uri-template":          {`([\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?[a-zA-Z]\w*(,[a-zA-Z]\w*)*\})*`, `.*`},
		"uuid":                  {uuid(hex, hex), `.{32,}`},
		"json-pointer":          {jsonPointer, `(/.*)?`},
		"relative-json-pointer": {`(0|[1-9]{1,3})(#|` + jsonPointer + `)`, `\d.*`},
		"regex":                 {regexFormat, `.*`},
		"base64":                {base64, `.*`},
	}
	for _, version := range strings.Split("1345678", "") {
		all["uuid"+version] = format{uuid(version, `[89abAB]`), all["uuid"].wide}
	}
	// ASCII is a part of each international form.
	all["idn-email"], all["idn-hostname"] = all["email"], all["hostname"]
	all["iri"], all["iri-reference"] = all["uri"], all["uri-reference"]
	return all
}()

// Patterns are no regular language, so these have groups only one deep.
const (
	regexEscape = `\\[dDsSwW.*+?()\[\]{}|^$\\/]`
	regexAtom   = `([\w .,:;/@=<>!#%&~'"-]|` + regexEscape +
		`|\[\^?(a-z|A-Z|a-f|A-F|0-9|1-9|[\w .,:/@%+]|` + regexEscape + `)+-?\])`
	regexCount  = `(([*+?]|\{\d{1,3},?\}|\{[01],[1-9]\d?\}|\{\d,[1-9]\d\})\??)?`
	regexFormat = `\^?((` + regexAtom + `|\((\?:)?(` + regexAtom + regexCount + `|\|)*\))` + regexCount + `|\|)*\$?`
)

// httpURLLength is the maxLength by which pydantic's HttpUrl, which takes only http and https, differs from any URI.
const httpURLLength int64 = 2083

func (d *document) format(at *location) *formula {
	name := as[string](at, "a string")
	f, ok := formats[name]
	if !ok {
		return nil
	}
	length, pattern := d.sibling(at, "maxLength"), d.sibling(at, "pattern")
	if name == "uri" && pattern == nil && length != nil && length.value == httpURLLength {
		f.narrow = webURI
	}
	l, ok := d.formats[f]
	if !ok {
		l = language{d.r.Parse(f.narrow, regular.Narrow), d.r.Parse(`(?s)`+f.wide, regular.Wide)}
		d.formats[f] = l
	}
	// Some releases of zod call a time without an offset "time". Their pattern says what they mean.
	if name == "time" && pattern != nil {
		both := d.r.And(l.narrow, d.pattern(as[string](pattern, "a string")).narrow)
		if !d.r.Live(regular.Start(both)) {
			return nil
		}
	}
	return d.stringsIn(l)
}
