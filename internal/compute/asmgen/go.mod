module github.com/zenlm/zq/internal/compute/asmgen

go 1.26.0

require (
	github.com/mmcloughlin/avo v0.6.0
	github.com/zenlm/zq v0.0.0-00010101000000-000000000000
)

require (
	golang.org/x/mod v0.43.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
	golang.org/x/tools v0.53.0 // indirect
)

replace github.com/zenlm/zq => ../../..
