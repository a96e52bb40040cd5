package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"github.com/zenlm/zq/cmd/zq/internal/lineedit"
	"github.com/zenlm/zq/internal/decode/reply"
)

const chatHelp = `/help        shows this
/image FILE  shows the model an image before your next message
/reset       forgets the conversation
/exit        ends the chat, as Ctrl-D does
Ctrl-C       stops the answer, or gives up the line
Up, Down     go through your earlier lines
\ and Enter  begins another line of the same turn; pasted lines are one turn too
`

// commandSpelling is what a mistyped command looks like, and a path or a sentence does not.
var commandSpelling = regexp.MustCompile(`^/[a-z?]+$`)

// chat takes turns until the input ends. At a terminal it outlives an error, since the conversation is intact.
func (in *invocation) chat(conversation *reply.Conversation) error {
	interactive := isTerminal(in.stdin)
	next := in.lines()
	if interactive {
		in.settings.Progress.Notef("Type a message. /help lists the commands, and /exit ends the chat.")
		next = in.typedTurns()
	}
	for {
		turn, err := next()
		switch command := strings.ToLower(strings.TrimSpace(turn)); {
		case errors.Is(err, io.EOF) || command == "/exit":
			return nil
		case err != nil:
			return err
		case command == "":
		case command == "/reset":
			conversation.Reset()
		case strings.HasPrefix(command, "/image "):
			err := conversation.Attach(in.ctx, strings.Trim(strings.TrimSpace(turn)[len("/image "):], ` '"`))
			if err != nil && !interactive {
				return err
			} else if err != nil {
				in.settings.Progress.Warnf("%v", err)
			}
		case command == "/help":
			_, _ = io.WriteString(in.stderr, chatHelp)
		case !interactive:
			if err := in.answer(in.ctx, conversation, turn); err != nil {
				return err
			}
		case commandSpelling.MatchString(command):
			in.settings.Progress.Warnf("%s is no command: /help lists them", command)
		default:
			err := in.stoppableAnswer(conversation, turn)
			if err != nil && in.ctx.Err() != nil {
				return err
			} else if err != nil {
				in.settings.Progress.Warnf("%v", err)
			}
		}
	}
}

func (in *invocation) stoppableAnswer(conversation *reply.Conversation, turn string) error {
	ctx, stop := context.WithCancelCause(in.ctx)
	defer stop(nil)
	undo := divertInterrupt(in.ctx, func() { stop(reply.ErrStopped) })
	defer undo()
	return in.answer(ctx, conversation, turn)
}

// typedTurns returns a function that gives each turn from the terminal, and then io.EOF.
func (in *invocation) typedTurns() func() (string, error) {
	if !isTerminal(in.stderr) || in.getenv("TERM") == "dumb" {
		return in.promptedLines()
	}
	editor := lineedit.New(in.ctx, in.stdin.(*os.File), in.stderr.(*os.File), maxInputBytes)
	return func() (string, error) {
		for warned := false; ; {
			turn, err := editor.Read()
			switch {
			case errors.Is(err, lineedit.ErrInterrupted) && warned:
				return "", io.EOF
			case errors.Is(err, lineedit.ErrInterrupted): // it may have been meant for an answer that just ended
				_, _ = fmt.Fprintln(in.stderr, "Press Ctrl-C again, or Ctrl-D, to end the chat.")
			case errors.Is(err, lineedit.ErrTooLong):
				in.settings.Progress.Warnf("%v", err)
			case !errors.Is(err, lineedit.ErrCancelled):
				return turn, err
			}
			warned = errors.Is(err, lineedit.ErrInterrupted)
		}
	}
}

// promptedLines is for a terminal that zq cannot draw on, and which so edits each line itself.
func (in *invocation) promptedLines() func() (string, error) {
	next := in.lines()
	return func() (string, error) {
		_, _ = io.WriteString(in.stderr, "> ")
		line, err := next()
		if err != nil { // Ctrl-C and Ctrl-D leave the cursor after the prompt
			_, _ = io.WriteString(in.stderr, "\n")
		}
		return line, err
	}
}
