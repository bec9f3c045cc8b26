"""Where a number comes from. Plain strings, so that they survive a DataFrame's concat and a CSV."""

from mlsys_kit.hardware.devices import describe


def measured(device: object = "cpu") -> str:
    return f"measured: {describe(device)}"


def recorded(hardware: str, date: str) -> str:
    return f"recorded: {hardware}, {date}"


def simulated(model: str) -> str:
    return f"simulated: {model}"


def paper(citation: str) -> str:
    return f"paper: {citation}"
