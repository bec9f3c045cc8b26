"""The figures that `mlsys-kit record` measured on a GPU, for a lab to show on a laptop."""

import base64
import html

from mlsys_kit.experiments import recordings
from mlsys_kit.hardware import files
from mlsys_kit.lab.course import catalogue


class OnAGpu:
    """Every recording of these figures or techniques, drawn with its stamp."""

    def __init__(self, *names: str) -> None:
        paths = {f: recordings.path(files.shipped("data"), f.name) for f in catalogue.choose(names)}
        self.recordings = {figure: recordings.read(path) for figure, path in paths.items() if path.exists()}

    def __repr__(self) -> str:
        if not self.recordings:
            return (
                "This copy has no GPU recordings of these figures. On a GPU, 'mlsys-kit record' makes them."
            )
        return f"Recorded: {', '.join(figure.name for figure in self.recordings)}"

    def _repr_html_(self) -> str:
        parts = []
        for figure, recording in self.recordings.items():
            versions = ", ".join(f"{name} {version}" for name, version in recording.versions.items())
            caption = f"{figure.name}: {figure.about}. {recording.hardware}, {recording.date}; {versions}."
            png = base64.b64encode(figure.draw(recording.table)._repr_png_()).decode()
            parts.append(f'<img src="data:image/png;base64,{png}"><p>{html.escape(caption)}</p>')
        return "".join(parts) or f"<p><i>{html.escape(repr(self))}</i></p>"
