"""The numbers that the papers published, from `data/papers.csv`."""

import pandas as pd

from mlsys_kit.hardware import origin
from mlsys_kit.hardware.files import shipped


def published(claim: str) -> pd.DataFrame:
    """The rows of one claim: series, x, value, unit and origin. A missing value means out of memory."""
    table = pd.read_csv(shipped("data") / "papers.csv")
    rows = table[table["claim"] == claim]
    if rows.empty:
        raise KeyError(
            f"No published claim is called {claim!r}. There are: {', '.join(table['claim'].unique())}"
        )
    rows = rows.assign(origin=rows["paper"].map(origin.paper))
    return rows[["series", "x", "value", "unit", "origin"]].reset_index(drop=True)
