package protocol

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/host"
	"github.com/zenlm/zq/job"
)

func ollamaDetails(d host.Details) object {
	size, _ := d.Metadata["general.size_label"].(string)
	return object{
		"format": "gguf", "family": d.Architecture, "families": []string{d.Architecture}, "parent_model": "", "parameter_size": size, "quantization_level": d.Type,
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
		if models = append(models, m); loadedOnly {
			m["size"], m["size_vram"], m["context_length"], m["expires_at"] = o.Bytes, 0, o.Context, time.Now().AddDate(100, 0, 0)
		}
	}
	return x.reply(object{"models": models})
}

func ollamaTags(x *exchange) error   { return x.ollamaList(false) }
func ollamaLoaded(x *exchange) error { return x.ollamaList(true) }

func (x *exchange) ollamaName() string { return cmp.Or(x.body.text("model"), x.body.text("name")) }

func ollamaShow(x *exchange) error {
	d, err := x.Host.Details(x.ctx, x.ollamaName())
	if err != nil {
		return err
	}
	capabilities := []string{"embedding"}
	if d.Predicts {
		capabilities = []string{"completion", "tools"}
	}
	if strings.Contains(d.Template, "</think>") {
		capabilities = append(capabilities, "thinking")
	}
	return x.reply(object{
		"modelfile": "", "parameters": "", "template": d.Template, "details": ollamaDetails(d), "model_info": d.Metadata, "capabilities": capabilities, "modified_at": d.Added,
	})
}

// managed returns the hub id that a request names, if the operator lets clients do so.
func (x *exchange) managed() (string, error) {
	if !x.Manage {
		return "", &host.Fault{Status: http.StatusForbidden, Message: "this server does not download or delete models: start it with --ollama-manage"}
	}
	name := strings.TrimSuffix(x.ollamaName(), ":latest")
	return strings.TrimPrefix(strings.TrimPrefix(name, "hf.co/"), "huggingface.co/"), *x.body.err
}

func ollamaPull(x *exchange) error {
	streams := x.body.is("stream", true)
	id, err := x.managed()
	if err != nil {
		return err
	}
	var shown time.Time
	if streams {
		x.beginLines()
	}
	err = x.Host.Pull(x.ctx, id, func(e job.Event) {
		if streams && e.Total > 0 && time.Since(shown) > time.Second/4 {
			shown = time.Now()
			x.line(object{"status": e.Stage, "total": e.Total, "completed": e.Done})
		}
	})
	if err == nil && streams {
		x.line(object{"status": "success"})
	} else if err == nil {
		return x.reply(object{"status": "success"})
	}
	return err
}

func ollamaDelete(x *exchange) error {
	id, err := x.managed()
	if err != nil {
		return err
	}
	return x.Host.Delete(id)
}
