package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/zenlm/zq/internal/base/usageerr"
)

type completionCommand struct {
	Shell string `arg:"" help:"bash, zsh or fish."`
}

// Each script takes the commands, and a case for each that sets its flags. Other words are files.
var completions = map[string]struct{ script, eachCase string }{
	"bash": {`_zq() {
	local word=${COMP_WORDS[COMP_CWORD]} choices='%s' earlier
	for earlier in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
		case $earlier in
%s		*) continue ;;
		esac
		[[ $word == -* ]] || return 0
		break
	done
	COMPREPLY=($(compgen -W "$choices" -- "$word"))
}
complete -o default -F _zq zq
`, "\t\t%s) choices='%s' ;;\n"},
	"zsh": {`_zq() {
	local choices='%s' earlier
	for earlier in "${(@)words[2,CURRENT-1]}"; do
		case $earlier in
%s		*) continue ;;
		esac
		[[ $PREFIX == -* ]] || { _files; return }
		break
	done
	compadd -- ${=choices}
}
compdef _zq zq
`, "\t\t%s) choices='%s' ;;\n"},
	"fish": {"complete -c zq -f -n __fish_use_subcommand -a '%s'\n%s",
		"complete -c zq -n '__fish_seen_subcommand_from %s; " +
			"and string match -q -- \"-*\" (commandline -ct)' -a '%s'\n"},
}

func (c *completionCommand) Run(in *invocation, parsed *kong.Context) error {
	name, err := usageerr.Choice("the shell", c.Shell, "bash", "zsh", "fish")
	if err != nil {
		return err
	}
	var commands []string
	var cases strings.Builder
	for _, command := range parsed.Model.Children {
		var flags []string
		for _, flag := range slices.Concat(command.Flags, parsed.Model.Flags) {
			if !flag.Hidden {
				flags = append(flags, "--"+flag.Name)
			}
		}
		commands = append(commands, command.Name)
		fmt.Fprintf(&cases, completions[name].eachCase, command.Name, strings.Join(flags, " "))
	}
	script := fmt.Sprintf(completions[name].script, strings.Join(commands, " "), cases.String())
	return in.report(script, func() string { return script })
}
