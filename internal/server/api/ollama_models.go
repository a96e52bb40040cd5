package api

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/server/host"
	"github.com/zenlm/zq/job"
)

func ollamaDetails(d host.Details) object {
	size, _ := d.Metadata["general.size_label"].(string)
	return object{
		"format": "gguf", "family": d.Architecture, "families": []string{d.Architecture}, "parent_model": "",
		"parameter_size": size, "quantization_level": d.Type,
	}
}

func (x *exchange) ollamaList(loadedOnly bool) error {
	models := []object{}
	for _, o := range x.Host.Offers() {
		if loadedOnly && o.Context == 0 {
			continue
		}
		d, _ := x.Host.Details(x.ctx, o.Name) // one that does not open is listed without any
		m := object{
			"name": o.Name, "model": o.Name, "modified_at": o.Added, "size": o.FileBytes, "details": ollamaDetails(d),
			"digest": fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, o.Name, o.FileBytes))),
		}
		if loadedOnly {
			m["size"], m["size_vram"], m["context_length"] = o.Bytes, 0, o.Context
			m["expires_at"] = cmp.Or(o.Expires, time.Now().AddDate(100, 0, 0))
		}
		models = append(models, m)
	}
	return x.reply(object{"models": models})
}

func ollamaTags(x *exchange) error   { return x.ollamaList(false) }
func ollamaLoaded(x *exchange) error { return x.ollamaList(true) }

func ollamaShow(f *fields) action {
	name := f.get("model", "name").text()
	// Neither can change what the file's headers say.
	for _, key := range []string{"verbose", "options"} {
		f.get(key).ignore()
	}
	return func(x *exchange) error {
		d, err := x.Host.Details(x.ctx, name)
		if err != nil {
			return err
		}
		capabilities := []string{"embedding"}
		if d.Predicts {
			capabilities = []string{"completion", "tools"}
		}
		if d.Sees {
			capabilities = append(capabilities, "vision")
		}
		if strings.Contains(d.Template, "</think>") {
			capabilities = append(capabilities, "thinking")
		}
		return x.reply(object{
			"modelfile": "", "parameters": "", "template": d.Template, "details": ollamaDetails(d),
			"model_info": d.Metadata, "capabilities": capabilities, "modified_at": d.Added,
		})
	}
}

// managed makes an action on the hub id that a request names, if the operator lets clients do so.
func (f *fields) managed(act func(x *exchange, id string) error) action {
	id := strings.TrimSuffix(f.get("model", "name").text(), ":latest")
	id = strings.TrimPrefix(strings.TrimPrefix(id, "hf.co/"), "huggingface.co/")
	return func(x *exchange) error {
		if !x.Manage {
			return &host.Fault{
				Status:  http.StatusForbidden,
				Message: "this server does not download or delete models: start it with --ollama-manage",
			}
		}
		return act(x, id)
	}
}

func ollamaPull(f *fields) action {
	streams := f.get("stream").is(true)
	return f.managed(func(x *exchange, id string) error {
		if streams {
			x.beginLines()
		}
		var shown time.Time
		err := x.Host.Pull(x.ctx, id, func(e job.Event) {
			if streams && e.Total > 0 && time.Since(shown) > time.Second/4 {
				shown = time.Now()
				x.line(object{"status": e.Stage, "total": e.Total, "completed": e.Done})
			}
		})
		if err != nil {
			return err
		}
		if !streams {
			return x.reply(object{"status": "success"})
		}
		x.line(object{"status": "success"})
		return nil
	})
}

func ollamaDelete(f *fields) action {
	return f.managed(func(x *exchange, id string) error { return x.Host.Delete(id) })
}
