package api

import (
	"slices"
	"strconv"
	"time"

	"github.com/zenlm/zq/internal/server/host"
)

// modelObject has OpenAI's fields and Anthropic's, whose clients ask at the same path.
func modelObject(o host.Offer) object {
	described := object{
		"id": o.Name, "object": "model", "created": o.Added.Unix(), "owned_by": "zq",
		"type": "model", "display_name": o.Name,
		"created_at": o.Added.UTC().Format(time.RFC3339), "lifecycle": "active",
	}
	if o.Task != "" {
		described["task"] = o.Task
	}
	if o.Context > 0 {
		described["max_model_len"], described["max_input_tokens"] = o.Context, o.Context
	}
	return described
}

// listModels lists the models, and supports Anthropic's parameters for pagination.
func listModels(x *exchange) error {
	query, offers := x.r.URL.Query(), x.Host.Offers()
	limit := len(offers)
	if query.Has("limit") {
		var err error
		limit, err = strconv.Atoi(query.Get("limit"))
		if err != nil || limit < 1 {
			return host.Invalid("limit", "limit must be a whole number above 0")
		}
	}
	for _, key := range []string{"after_id", "before_id"} {
		place := slices.IndexFunc(offers, func(o host.Offer) bool { return o.Name == query.Get(key) })
		switch {
		case !query.Has(key):
		case place < 0:
			return host.Invalid(key, "%s names no model of the list", key)
		case key == "after_id":
			offers = offers[place+1:]
		default:
			offers = offers[:place]
		}
	}
	more := len(offers) > limit
	if more && query.Has("before_id") {
		offers = offers[len(offers)-limit:]
	} else if more {
		offers = offers[:limit]
	}
	data := []object{}
	for _, o := range offers {
		data = append(data, modelObject(o))
	}
	page := object{"object": "list", "data": data, "has_more": more, "first_id": nil, "last_id": nil}
	if len(offers) > 0 {
		page["first_id"], page["last_id"] = offers[0].Name, offers[len(offers)-1].Name
	}
	return x.reply(page)
}

func showModel(x *exchange) error {
	d, err := x.Host.Details(x.ctx, x.r.PathValue("name"))
	if err != nil {
		return err
	}
	return x.reply(modelObject(d.Offer))
}
