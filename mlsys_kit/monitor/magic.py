"""`%%monitor`: run a notebook cell under a Monitor, and print its banner."""

from typing import Any

from mlsys_kit.monitor.session import Monitor


def load_ipython_extension(shell: Any) -> None:
    """Importing the package in a notebook calls this, and so does `%load_ext mlsys_kit.monitor`."""
    from IPython.core.error import UsageError
    from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

    @magic_arguments()
    @argument("name", nargs="?", default="profile", help="the variable that gets the profile")
    @argument("--ops", action="store_true", help="also time each torch op")
    @argument("--timeline", action="store_true", help="also keep a timeline")
    def monitor(line: str, cell: str) -> None:
        """Run the cell under a Monitor, and print its banner."""
        options = parse_argstring(monitor, line)
        with Monitor(ops=options.ops, timeline=options.timeline) as run:
            result = shell.run_cell(cell)
        shell.user_ns[options.name] = run.profile
        print(run.profile.banner())
        if error := result.error_before_exec or result.error_in_exec:
            # The traceback has been shown. This stops Run All, as the cell would have.
            raise UsageError(f"the monitored cell raised {type(error).__name__}")

    shell.register_magic_function(monitor, "cell")
