package install

import (
	"os"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/roced/roced/tests/testnet"
)

// TestAction runs the step of action.yml as a runner would, and then a later step.
func TestAction(t *testing.T) {
	t.Parallel()
	var action struct {
		Inputs map[string]struct{ Default string }
		Runs   struct {
			Steps []struct {
				Run string
				Env map[string]string
			}
		}
	}
	text, err := os.ReadFile(testnet.Path(t, "action.yml"))
	testnet.Check(t, err)
	testnet.Check(t, yaml.Unmarshal(text, &action))
	h, _ := testnet.Pair(t, testnet.Link{})
	temp := testnet.Dir(t)
	step := func(netdev string) string {
		inputs := map[string]string{"${{ inputs.interface }}": netdev, "${{ inputs.name }}": action.Inputs["name"].Default}
		script := "cd " + temp + "; : >env; : >path; export RUNNER_TEMP=$PWD GITHUB_ENV=$PWD/env GITHUB_PATH=$PWD/path CFLAGS=-O0 GITHUB_ACTION_PATH=" + testnet.Quote(testnet.Path(t, "."))
		for name, value := range action.Runs.Steps[0].Env {
			script += " " + name + "=" + inputs[value]
		}
		return script + "; " + action.Runs.Steps[0].Run
	}
	later := "cd " + temp + "; env -i PATH=$(cat path):/usr/bin $(cat env) "

	h.Run(step("none"))
	matches(t, h.Run("cat", temp+"/env;", later+"rocectl lab -- ibv_devices"), `\A +device`, `rxe_roced0`)
	fails(t, h, step("eth9"), `^::error::roced cannot serve eth9$`)
	h.Run(step(action.Inputs["interface"].Default))
	server := h.Start(later + "ibv_rc_pingpong -d rxe0 -g 1 -n 20 -c")
	h.AwaitTCP(18515)
	matches(t, h.Run(later+"ibv_rc_pingpong -d rxe0 -g 1 -n 20 -c localhost"), `^20 iters in`)
	server.Wait()
}
