package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/roced/roced/cmd/rocectl/internal/check"
	"github.com/roced/roced/cmd/rocectl/internal/lab"
	"github.com/roced/roced/cmd/rocectl/internal/run"
	"github.com/roced/roced/internal/admin"
)

func init() { register(runCommand) }

func runCommand(g *globals) *cobra.Command {
	var options run.Options
	var checks check.Options
	var trace traceFile
	var ownInterface string
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Run an unmodified RDMA program on this node",
		Long: `Run replaces itself with COMMAND, in an environment where the stock libibverbs
and librdmacm find roced's devices. The command's children find them too.

On a link that hardware owns, the command runs on the kernel's device instead.
A process gets one kind or the other: that of --link, or of a device that its
arguments name, or else hardware if any is active.

With --interface no daemon is needed: run starts a node on that interface, for as
long as the command runs. That needs no capability, and no writable root. The
node takes its settings from roced's variables, such as ROCED_XDP_MODE.

With --check, run stays beside the command, explains its failed verbs and
completions, and reports what passes here and fails on hardware. With --trace,
it writes a timeline of the command's requests.

With ROCED_DEBUG=1, the cause of every refused call goes to standard error.`,
		Example: `  rocectl run -- ibv_devinfo
  rocectl run -- ib_write_bw 192.0.2.2
  rocectl run --check -- ./app
  rocectl run --interface eth0 -- ib_write_bw`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checks.Validate(); err != nil {
				return usageError{err}
			}
			options.SoftwareOnly = checks.Enabled() || trace != ""
			if cmd.Flags().Changed("interface") {
				return runWithNode(cmd, g, ownInterface, args, options, checks, trace)
			}
			links, err := admin.NewClient(g.runDir).Links(cmd.Context())
			if err != nil {
				return err
			}
			options.RunDir = g.runDir
			launch, err := run.Prepare(args, os.Environ(), links, options)
			if err != nil {
				return err
			}
			if launch.Note != "" {
				say("%s", launch.Note)
			}
			if !options.SoftwareOnly {
				return launch.Exec()
			}
			return exit(trace.around([]lab.Host{{RunDir: g.runDir}}, false, launch.Env, func(env []string) (lab.Status, error) {
				return runChecked(checks, []string{g.runDir}, env, func(env []string) (lab.Status, error) { return lab.RunChild(launch.Path, args, env) })
			}))
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // flags after COMMAND are its own
	flags.StringVar(&ownInterface, "interface", "", "run a node on the interface of this `name`, for as long as the command")
	flags.StringVar(&options.Link, "link", "", "device or interface `name` that decides between roced and hardware")
	flags.BoolVar(&options.SharePages, "share-pages", false, "move the pages of large regions to shared memory, for speed")
	checks.AddFlags(flags)
	trace.addFlag(flags)
	return cmd
}
