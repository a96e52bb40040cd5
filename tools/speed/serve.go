//go:build linux

package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/zenlm/zq/internal/measure/loadtest"
)

// Each client sends one request of these sizes.
const promptWords, outputTokens = 64, 48

// restPerGigabyte is how long a server stays idle once it is ready. zq repacks then, and llama-server before.
const restPerGigabyte = 5 * time.Second

var clients = []int{1, 8, 32}

// server returns one side's command, and the path that says when it is ready.
func server(side int, file, port string) (*exec.Cmd, string) {
	arguments := []string{"-m", file, "--host", "127.0.0.1", "--port", port, "-t", strconv.Itoa(*threads)}
	if side == 0 {
		return exec.Command(*zq, append([]string{"serve", "-q"}, arguments...)...), "/ready"
	}
	slots := slices.Max(clients)
	arguments = append(arguments, "-np", strconv.Itoa(slots), "-c", strconv.Itoa(256*slots))
	return exec.Command(filepath.Join(*llama, "llama-server"), arguments...), "/health"
}

func freePort() string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	check(listener.Close())
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

func waitFor(url string) error {
	for start := time.Now(); time.Since(start) < 2*time.Minute; time.Sleep(100 * time.Millisecond) {
		response, err := http.Get(url)
		if err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK {
			return nil
		}
	}
	return fmt.Errorf("%s is not ready after two minutes", url)
}

// load starts a server, and returns a row for each number of clients.
func load(side int, file string) ([]loadtest.Row, error) {
	port := freePort()
	command, ready := server(side, file, port)
	check(command.Start())
	defer func() { _, _ = command.Process.Kill(), command.Wait() }() // it has nothing to save
	o := loadtest.Options{
		URL: "http://127.0.0.1:" + port, Clients: clients, Requests: 1,
		PromptWords: promptWords, OutputTokens: outputTokens,
	}
	if err := waitFor(o.URL + ready); err != nil {
		return nil, err
	}
	info, err := os.Stat(file)
	if err != nil {
		return nil, err
	}
	time.Sleep(time.Duration(1+info.Size()>>30) * restPerGigabyte)
	return loadtest.Run(context.Background(), o)
}

// served has the turns for one number of clients.
type served struct{ Speed, FirstToken turns }

func measureServers(file string) []served {
	all := make([]served, len(clients))
	inTurns(func(side int) {
		rows, err := load(side, file)
		check(err)
		for i, row := range rows {
			if row.Failed > 0 || row.OutputTokens != row.Requests*outputTokens {
				log.Fatalf("a server did not answer all requests in full: %+v", row)
			}
			all[i].Speed[side] = append(all[i].Speed[side], row.TokensPerSecond)
			all[i].FirstToken[side] = append(all[i].FirstToken[side], row.FirstToken.P50/1000)
		}
	})
	return all
}

func serveTable(files []string) {
	printHeader("file", "clients", "zq, tokens/s", "llama-server", "ratio",
		"zq, median first token, s", "llama-server", "ratio")
	for _, file := range files {
		for i, s := range kept(label(file)+".serve", func() []served { return measureServers(file) }) {
			title := []string{label(file), strconv.Itoa(clients[i])}
			printRow(slices.Concat(title, s.Speed.cells("%.1f"), s.FirstToken.cells("%.2f"))...)
		}
	}
}
