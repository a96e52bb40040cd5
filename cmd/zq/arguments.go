package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/zenlm/zq/internal/base/usageerr"
)

// respell turns the habits of llama.cpp's users into zq's own arguments. That has to come before
// kong, which would read -ngl as -n with the value "gl".
func respell(root *kong.Node, arguments []string) ([]string, error) {
	r := respelling{root: root, rest: arguments}
	for len(r.rest) > 0 {
		word := r.take()
		switch {
		case word == "--":
			r.done, r.rest = slices.Concat(r.done, []string{word}, r.rest), nil
		case word == "--version":
			return append([]string{"version"}, slices.DeleteFunc(slices.Clone(arguments), isNoOutputFlag)...), nil
		case strings.HasPrefix(word, "-") && word != "-":
			if err := r.flag(word); err != nil {
				return nil, err
			}
		case word == "help" && r.command == nil:
			r.rest = append(slices.Clip(r.rest), "--help")
		default:
			if r.command == nil {
				r.command = commandNamed(root, word)
			}
			r.done = append(r.done, word)
		}
	}
	return r.done, nil
}

func isNoOutputFlag(word string) bool { return word != "--json" }

func commandNamed(root *kong.Node, name string) *kong.Node {
	for _, command := range root.Children {
		if command.Name == name {
			return command
		}
	}
	return nil
}

type respelling struct {
	root *kong.Node
	// command is nil until its name has come.
	command    *kong.Node
	done, rest []string
}

func (r *respelling) take() string {
	word := r.rest[0]
	r.rest = r.rest[1:]
	return word
}

func flagOf(node *kong.Node, spelling string) *kong.Flag {
	for _, flag := range node.Flags {
		long, isLong := strings.CutPrefix(spelling, "--")
		isShort := flag.Short != 0 && spelling == "-"+string(flag.Short)
		if isShort || isLong && (flag.Name == long || slices.Contains(flag.Aliases, long)) {
			return flag
		}
	}
	return nil
}

// own returns the flag that a spelling is here, or nil.
func (r *respelling) own(spelling string) *kong.Flag {
	if flag := flagOf(r.root, spelling); flag != nil || r.command == nil {
		return flag
	}
	return flagOf(r.command, spelling)
}

// keep passes on a flag, and the next word if that is its value, whatever it looks like.
func (r *respelling) keep(word string, valueFollows bool) {
	r.done = append(r.done, word)
	if valueFollows && len(r.rest) > 0 {
		r.done = append(r.done, r.take())
	}
}

func (r *respelling) flag(word string) error {
	spelling, value, joined := strings.Cut(word, "=")
	if strings.HasPrefix(spelling, "--") { // llama.cpp takes --top_k too
		spelling = strings.ReplaceAll(spelling, "_", "-")
		word = spelling + word[len(spelling):]
	}
	if flag := r.own(spelling); flag != nil {
		r.keep(word, !joined && !flag.IsBool())
		return nil
	}
	commandName := ""
	if r.command != nil {
		commandName = r.command.Name
	}
	h, known := habitOf(spelling, commandName)
	switch {
	case known && h.same != "" && r.own(h.same) != nil:
		r.rename(h, value, joined)
		return nil
	case known:
		return r.refuse(spelling, h)
	case strings.HasPrefix(spelling, "--") && r.command != nil && r.takers(spelling) != "":
		return usageerr.Errorf("%s is a flag of %s, and not of %s", spelling, r.takers(spelling), commandName)
	}
	r.keep(word, r.endsInValueFlag(word))
	return nil
}

// endsInValueFlag reports whether a run of short flags, such as -qt, leaves a value to the next word.
func (r *respelling) endsInValueFlag(word string) bool {
	for i, letter := range word[1:] {
		if flag := r.own("-" + string(letter)); flag == nil || !flag.IsBool() {
			return flag != nil && i == len(word)-2
		}
	}
	return false
}

func (r *respelling) rename(h habit, value string, joined bool) {
	if r.own(h.same).IsBool() && !joined {
		r.keep(h.same, false)
		return
	}
	if !joined && len(r.rest) == 0 {
		r.keep(h.same, false) // kong says that the value is missing
		return
	}
	if !joined {
		value = r.take()
	}
	own, special := h.values[value]
	switch {
	case special && own == "":
	case special:
		r.keep(h.same+"="+own, false)
	case joined:
		r.keep(h.same+"="+value, false)
	default:
		r.done = append(r.done, h.same, value)
	}
}

// takers names the commands that have a flag, or returns "".
func (r *respelling) takers(spelling string) string {
	var names []string
	for _, command := range r.root.Children {
		if flagOf(command, spelling) != nil {
			names = append(names, command.Name)
		}
	}
	if len(names) < 2 {
		return strings.Join(names, "")
	}
	return strings.Join(names[:len(names)-1], ", ") + " and " + names[len(names)-1]
}

func (r *respelling) refuse(spelling string, h habit) error {
	advice := h.advice
	switch {
	case h.same != "" && r.command == nil:
		advice = fmt.Sprintf("zq's is %s, which goes after the command", h.same)
	case h.same != "":
		advice = fmt.Sprintf("zq's is %s, a flag of %s, and not of %s", h.same, r.takers(h.same), r.command.Name)
	case r.takers(spelling) != "":
		advice += fmt.Sprintf(" (%s is a flag of %s)", spelling, r.takers(spelling))
	}
	return usageerr.Errorf("llama.cpp's %s: %s", spelling, advice)
}
