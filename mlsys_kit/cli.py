"""The `mlsys-kit` command. Each command imports what it needs, so that `--help` is instant."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="ML-systems papers as working tools and labs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a monitored script's traceback looks as it does without us
)


@contextlib.contextmanager
def _errors_in_words() -> Iterator[None]:
    """Bad input gets its message, with no traceback."""
    try:
        yield
    except (OSError, ValueError) as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None


def _finish(failed: list[str]) -> None:
    if failed:
        raise ValueError(f"Failed: {', '.join(failed)}. Anything else was written.")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    folder: Annotated[str, typer.Argument(help="Where your copies of the labs live.")] = "labs",
) -> None:
    """Copy the labs that FOLDER lacks into it and open JupyterLab there. Options go to JupyterLab."""
    from mlsys_kit.lab.launch import open_labs

    options = context.args
    if folder.startswith("-"):  # no folder was given, and the first option took its place
        folder, options = "labs", [folder, *options]
    open_labs(Path(folder), options)


@app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
def monitor(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python script, as it is.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for logs.")] = Path("monitor-logs"),
    ops: Annotated[bool, typer.Option("--ops", help="Also time each torch op.")] = False,
    timeline: Annotated[bool, typer.Option("--timeline", help="Also keep a timeline.")] = False,
) -> None:
    """Run SCRIPT under the monitor, also under torchrun or mpiexec. What follows SCRIPT is passed to it."""
    from mlsys_kit.monitor.script import run

    run(script, context.args, out, ops=ops, timeline=timeline)


@app.command()
def report(
    path: Annotated[
        Path, typer.Argument(help="Monitor logs or PyTorch profiler traces: a file or a folder.")
    ],
    against: Annotated[Path | None, typer.Option(help="An earlier run to compare with.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a self-contained page.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write the table of calls.")] = None,
    perfetto: Annotated[Path | None, typer.Option(help="Write the timeline, for Perfetto.")] = None,
) -> None:
    """Print the banner of a run, with advice."""
    from mlsys_kit.monitor import banner, compare, export, load

    with _errors_in_words():
        profile, earlier = load(path), load(against) if against else None
        for target in filter(None, (html, csv, perfetto)):
            if target.exists() and any(map(target.samefile, profile.files + (earlier or profile).files)):
                raise ValueError(f"{target} is being read; write to another file")
        typer.echo(profile.banner())
        if earlier:
            typer.echo(f"\n{banner.changes(compare(earlier, profile))}")
        if html:
            export.write_text(html, profile.html(earlier))
        if csv:
            export.write_text(csv, export.csv(profile.calls))
        if perfetto:
            profile.save_timeline(perfetto)


Names = Annotated[
    list[str] | None,
    typer.Argument(help="Figures or techniques, such as schedule or schedule.claims. All, if none."),
]


@app.command()
def figures(
    names: Names = None,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder to write in.")] = Path("figures"),
    quick: Annotated[bool, typer.Option("--quick/--full", help="The smallest sizes, or the labs'.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Only name the figures.")] = False,
) -> None:
    """Redraw the papers' figures as PDF, SVG and PNG, each with a CSV of its numbers and their origin."""
    from mlsys_kit.lab.course import catalogue

    with _errors_in_words():
        chosen = catalogue.choose(names or [])
        if listing:
            typer.echo("\n".join(f"{figure.name:33}{figure.about}" for figure in chosen))
            return
        from mlsys_kit.lab.course.figures import draw

        _finish(draw(chosen, out, quick))


@app.command()
def record(
    names: Names = None,
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="Write here, not in the kit's data, which labs read.")
    ] = None,
) -> None:
    """Measure the figures on this machine's GPU, for laptops to show as recorded."""
    from mlsys_kit.hardware.files import shipped
    from mlsys_kit.lab.course import catalogue

    with _errors_in_words():
        chosen = catalogue.choose(names or [])
        from mlsys_kit.lab.course.figures import record

        _finish(record(chosen, out or shipped("data")))


@app.command()
def notebooks(
    folder: Annotated[Path, typer.Argument(help="Gets student/ and solutions/.")],
    lab: Annotated[list[str] | None, typer.Option(help="Only labs whose names start with this.")] = None,
    answers: Annotated[bool, typer.Option(help="Fold each answer below its exercise.")] = True,
    seed: Annotated[int, typer.Option(help="Chooses the inputs that the checks draw.")] = 0,
) -> None:
    """Write student and solution notebooks for a course."""
    from mlsys_kit.lab.build import write_course

    with _errors_in_words():
        typer.echo("\n".join(map(str, write_course(folder, lab or (), answers=answers, seed=seed))))


@app.command()
def grade(
    folder: Annotated[Path, typer.Argument(help="Submitted notebooks, at any depth.")],
    out: Annotated[Path | None, typer.Option(dir_okay=False, show_default="FOLDER/grades.csv")] = None,
    seed: Annotated[int, typer.Option(help="Answers must pass on this seed and the next two.")] = 0,
    timeout: Annotated[float, typer.Option(help="Seconds for each exercise.")] = 30,
) -> None:
    """Grade the notebooks in FOLDER and write a CSV. This runs students' code: use a container."""
    from mlsys_kit.lab.grade import grade

    with _errors_in_words():
        grade(folder, out, seed=seed, timeout_s=timeout)


@app.command()
def doctor() -> None:
    """Say which paths this machine can run, and what would enable the rest."""
    from mlsys_kit.hardware.doctor import report

    typer.echo(report())
