"""The `mlsys-kit` command. Each command imports what it needs, so that `--help` is instant."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="ML-systems papers as working tools and labs.", no_args_is_help=True, add_completion=False
)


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


@app.command()
def doctor() -> None:
    """Say which paths this machine can run, and what would enable the rest."""
    import torch

    from mlsys_kit.hardware.devices import describe
    from mlsys_kit.hardware.doctor import capabilities

    gpus = [describe(f"cuda:{index}") for index in range(torch.cuda.device_count())]
    typer.echo(f"{describe()}; {', '.join(gpus) or 'no GPU'}; torch {torch.__version__}\n")
    for capability in capabilities():
        typer.echo(f"{'no ' if capability.missing else 'yes'}  {capability.name}")
        for remedy in capability.missing:
            typer.echo(f"       needs {remedy}")
