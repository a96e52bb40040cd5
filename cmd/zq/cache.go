package main

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/server/kvdisk"
	"github.com/zenlm/zq/internal/storage/hub"
)

//nolint:lll // a struct tag cannot be wrapped
type cacheCommand struct {
	Action        string        `arg:"" help:"list, verify or prune."`
	Folder        string        `arg:"" optional:"" name:"dir" help:"The cache's folder."`
	KVDiskDir     string        `name:"kv-disk-dir" placeholder:"DIR" help:"The folder, in place of the argument."`
	KVDiskSpaceMB *int          `name:"kv-disk-space-mb" placeholder:"N" help:"prune: the most MiB to leave; 0 removes all."`
	OlderThan     time.Duration `placeholder:"TIME" help:"prune: remove what has not been used for this long, such as 72h."`
}

func (c *cacheCommand) Run(in *invocation) error {
	action, err := usageerr.Choice("the action", c.Action, "list", "verify", "prune")
	folder := hub.ExpandHome(cmp.Or(c.Folder, c.KVDiskDir))
	space := *cmp.Or(c.KVDiskSpaceMB, new(math.MaxInt32))
	if err == nil && (folder == "" || space < 0 || c.OlderThan < 0) {
		err = usageerr.Errorf("give the cache's folder, and no negative size or time")
	}
	if err != nil {
		return err
	}
	store, err := kvdisk.Existing(folder, int64(min(space, math.MaxInt32))<<20)
	if err != nil {
		return err
	}
	if action == "list" {
		shares := store.List()
		return in.report(shares, func() string { return report.Cache(shares) })
	}
	v, err := store.Verify(in.ctx, action == "prune")
	if err != nil {
		return err
	}
	if action == "prune" {
		return c.prune(in, store, len(v.Damaged))
	}
	err = in.report(v, func() string {
		return fmt.Sprintf("%d blocks, of which %d are damaged\n", v.Blocks, len(v.Damaged))
	})
	if err == nil && len(v.Damaged) > 0 {
		err = fmt.Errorf(`%s is damaged: a server would pass it over, and "zq cache prune" removes it`, v.Damaged[0])
		return gateError{err}
	}
	return err
}

func (c *cacheCommand) prune(in *invocation, store *kvdisk.Store, damaged int) error {
	var before time.Time
	if c.OlderThan > 0 {
		before = time.Now().Add(-c.OlderThan)
	}
	removed, err := store.Prune(before)
	if err != nil {
		return err
	}
	removed.Damaged = damaged
	return in.report(removed, func() string {
		return fmt.Sprintf("removed %d blocks of %d bytes, and %d damaged ones\n",
			removed.Blocks, removed.Bytes, damaged)
	})
}
