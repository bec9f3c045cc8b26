"""Where a number comes from. Plain strings, so that they survive a DataFrame's concat and a CSV."""

from mlsys_kit.hardware.devices import describe

MEASURED = "measured: "


def measured(device: object = "cpu") -> str:
    return MEASURED + describe(device)


def recorded(hardware: str, date: str) -> str:
    return f"recorded: {hardware}, {date}"


def as_recorded(label: str, date: str) -> str:
    """A label as read back from a file. What was measured then is recorded now; the rest stay as they are."""
    return recorded(label.removeprefix(MEASURED), date) if label.startswith(MEASURED) else label


def simulated(model: str) -> str:
    return f"simulated: {model}"


def paper(citation: str) -> str:
    return f"paper: {citation}"
