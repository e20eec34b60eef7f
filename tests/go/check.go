// Checks our checkpoints and proofs with Go's sumdb packages. The job comes as JSON on standard input.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type job struct {
	Key, Old, New string
	Consistency   tlog.TreeProof
	Records       []struct {
		Index int64
		Leaf  []byte
		Proof tlog.RecordProof
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func open(text string, verifier note.Verifier) (int64, tlog.Hash) {
	signed, err := note.Open([]byte(text), note.VerifierList(verifier))
	must(err)
	lines := strings.Split(signed.Text, "\n")
	size, err := strconv.ParseInt(lines[1], 10, 64)
	must(err)
	root, err := tlog.ParseHash(lines[2])
	must(err)
	return size, root
}

func main() {
	var given job
	must(json.NewDecoder(os.Stdin).Decode(&given))
	verifier, err := note.NewVerifier(given.Key)
	must(err)
	oldSize, oldRoot := open(given.Old, verifier)
	size, root := open(given.New, verifier)
	must(tlog.CheckTree(given.Consistency, size, root, oldSize, oldRoot))
	for _, record := range given.Records {
		must(tlog.CheckRecord(record.Proof, size, root, record.Index, tlog.RecordHash(record.Leaf)))
	}
	fmt.Println("verified", len(given.Records))
}
