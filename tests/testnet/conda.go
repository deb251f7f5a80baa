package testnet

import (
	"os"
	"os/exec"
	"path/filepath"
)

// Conda returns a prefix that has these packages of conda-forge. It is kept under its name until make clean.
// Only soak tests may call it, since it needs micromamba.
func Conda(t T, name string, packages ...string) string {
	t.Helper()
	prefix := Path(t, "build/conda/"+name)
	done := filepath.Join(prefix, "installed")
	if _, err := os.Stat(done); err == nil {
		return prefix
	}
	Check(t, os.RemoveAll(prefix))
	args := append([]string{"create", "-q", "-y", "-p", prefix, "-c", "conda-forge"}, packages...)
	if output, err := exec.Command("micromamba", args...).CombinedOutput(); err != nil {
		t.Fatalf("installing conda-forge's %s, which takes micromamba on the PATH: %v\n%s", name, err, output)
	}
	Check(t, os.WriteFile(done, nil, 0o644))
	return prefix
}
