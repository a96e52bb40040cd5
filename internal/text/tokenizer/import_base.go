package tokenizer

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// An adapter's folder may hold a whole tokenizer, some of its files, or none. This file fills in the rest
// from the keys of the base model.

// base is the tokenizer of the model that an adapter is laid over.
type base struct {
	meta   *gguf.Metadata
	tokens []string
	// lendsVocabulary says that the folder has none of its own.
	lendsVocabulary bool
}

func newBase(meta *gguf.Metadata) *base {
	tokens, _ := meta.Strings(keyTokens)
	return &base{meta: meta, tokens: tokens}
}

// useBaseVocabulary starts from the base's tokens, and reports whether there are any.
func (im *importer) useBaseVocabulary() bool {
	b := im.base
	if b == nil || len(b.tokens) == 0 {
		return false
	}
	b.lendsVocabulary = true
	im.model, _ = b.meta.String(keyModel)
	im.merges, _ = b.meta.Strings(keyMerges)
	im.merges = slices.Clone(im.merges)
	if im.Pre == "" {
		im.Pre, _ = b.meta.String(keyPre)
	}
	im.rule = cmp.Or(ruleNamed(im.Pre), &rule{})
	types, _ := b.meta.Ints(keyTypes)
	scores, _ := b.meta.Floats(keyScores)
	im.nfc = boolOr(b.meta, keyNFC, false)
	im.normalizesSpaces = boolOr(b.meta, keyNormalizesSpaces, false)
	im.doublesSpace = boolOr(b.meta, keyDoublesSpace, false)
	im.spacePrefix = boolOr(b.meta, keySpacePrefix, true)
	im.prepend, _ = b.meta.String(keyPrepend)
	flags := readFlags(b.meta)
	for id, text := range b.tokens {
		e := entry{text: text, kind: typeNormal, flags: flags[int32(id)]}
		if id < len(types) {
			e.kind = types[id]
		}
		if e.kind == typeUserDefined && e.flags&(singleWord|normalized) == 0 {
			e.flags |= unmerged // it is spelled as text, and settleAdded has dropped the flag as needless
		}
		if id < len(scores) {
			e.score = scores[id]
		}
		im.entries = append(im.entries, e)
		im.ids[text] = int32(id)
	}
	im.inheritRoles()
	return true
}

func (im *importer) borrowsVocabulary() bool { return im.base != nil && im.base.lendsVocabulary }

// baseToken returns the id under one of the base's keys, if that token is still there.
func (im *importer) baseToken(key string) (int32, bool) {
	id, ok := im.base.meta.Int(key)
	return int32(id), ok && im.isAsInBase(id)
}

func (im *importer) isAsInBase(id int) bool {
	return id >= 0 && id < min(len(im.entries), len(im.base.tokens)) && im.entries[id].text == im.base.tokens[id]
}

// inheritRoles gives the base's tokens the roles for which the folder names none.
func (im *importer) inheritRoles() {
	for _, entry := range roleKeys {
		if im.config.tokenizer.role(entry.role) != "" || im.config.specialMap.role(entry.role) != "" {
			continue
		}
		if id, ok := im.baseToken(entry.key); ok {
			im.roles[entry.role] = id
		}
	}
}

// inherit takes from the base the roles, stop tokens and templates of which the folder says nothing.
func (im *importer) inherit() {
	if im.base == nil {
		return
	}
	im.inheritRoles()
	im.inheritStops()
	if len(im.templates) > 0 {
		return
	}
	for _, key := range im.base.meta.Keys() {
		source, _ := im.base.meta.String(key)
		if name, named := strings.CutPrefix(key, keyTemplate+"."); named {
			im.templates[name] = source
		} else if key == keyTemplate {
			im.templates[defaultTemplate] = source
		}
	}
}

// inheritStops keeps the base's stop tokens, as generate() does, unless the folder has a list of its own.
func (im *importer) inheritStops() {
	var stops []int32
	if id, ok := im.roles["eos"]; ok {
		stops = append(stops, id)
	}
	if own := im.config.generation.role("eos"); own != nil {
		stops = append(stops, slices.DeleteFunc(own, func(id int32) bool { return !slices.Contains(im.stops, id) })...)
	} else {
		listed, _ := im.base.meta.Ints(keyStops)
		stops = append(stops, slices.DeleteFunc(slices.Clone(listed), func(id int32) bool {
			return !im.isAsInBase(int(id))
		})...)
		for _, key := range []string{keyEOS, keyEOT, keyEOM} {
			if id, ok := im.baseToken(key); ok {
				stops = append(stops, id)
			}
		}
	}
	im.stops = nil
	for _, id := range stops {
		if !slices.Contains(im.stops, id) {
			im.stops = append(im.stops, id)
		}
	}
}

// writeOverBase replaces the base's keys.
func (im *importer) writeOverBase() {
	meta, own := im.base.meta, new(gguf.Metadata)
	im.write(own)
	if im.borrowsVocabulary() {
		im.keepBaseRules(own)
	}
	for _, key := range meta.Keys() {
		if _, kept := own.Get(key); !kept && strings.HasPrefix(key, "tokenizer.") {
			meta.Delete(key)
		}
	}
	for _, key := range own.Keys() {
		value, _ := own.Get(key)
		meta.Set(key, value)
	}
}

// keepBaseRules restores all that the base says of how text is cut into tokens, which importer does not read back.
func (im *importer) keepBaseRules(own *gguf.Metadata) {
	tokens, _ := own.Strings(keyTokens)
	for id := range tokens {
		if im.isAsInBase(id) { // it has the file's spelling already
			tokens[id] = im.base.tokens[id]
		}
	}
	own.Set(keyTokens, tokens)
	keys := slices.Concat(own.Keys(), im.base.meta.Keys())
	for _, key := range keys {
		value, inBase := im.base.meta.Get(key)
		switch {
		case im.decides(key):
		case strings.HasPrefix(key, "tokenizer.zq.") && strings.HasSuffix(key, "_token_ids"):
			im.joinLists(own, key)
		case !inBase:
			own.Delete(key)
		case key != keyScores && key != keyMerges && key != keyPre && strings.HasPrefix(key, "tokenizer."):
			own.Set(key, value)
		}
	}
}

// decides reports whether a key is the folder's to set, even if the vocabulary is the base's.
func (im *importer) decides(key string) bool {
	switch key {
	case keyTokens, keyTypes, keyStops, keyEOT, keyEOM:
		return true
	case keyAddBOS:
		return im.config.tokenizer.AddBOS != nil
	case keyAddEOS:
		return im.config.tokenizer.AddEOS != nil
	}
	for _, entry := range roleKeys {
		if entry.key == key {
			return true
		}
	}
	return strings.HasPrefix(key, keyTemplate)
}

// joinLists adds to a list of the tokens that have a flag those that have it in the base.
func (im *importer) joinLists(own *gguf.Metadata, key string) {
	flagged := map[int32]bool{}
	added, _ := own.Ints(key)
	for _, id := range added {
		flagged[id] = true
	}
	inherited, _ := im.base.meta.Ints(key)
	for _, id := range inherited {
		if im.isAsInBase(int(id)) {
			flagged[id] = true
		}
	}
	if len(flagged) > 0 {
		own.Set(key, slices.Sorted(maps.Keys(flagged)))
	}
}
