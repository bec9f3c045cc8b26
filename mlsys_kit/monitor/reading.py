"""A file or a folder of our logs, or of PyTorch profiler traces, as one log for each rank."""

import gzip
import re
import zlib
from pathlib import Path

import msgspec

from mlsys_kit.hardware import origin
from mlsys_kit.monitor import traces
from mlsys_kit.monitor.log import FORMAT, VERSION, RankLog

MAX_FILE_BYTES = 4 << 30  # after decompression
_UNSTATED = "Its trace states no rank, so it was numbered by the order of file names."


class _NotAProfile(ValueError):
    """Good JSON that is neither a log nor a trace. A folder may hold such files beside the others."""


class _Job(msgspec.Struct):
    rank: int | None = None
    world_size: int = 1


class _Card(msgspec.Struct):
    name: str = ""


class _Document(msgspec.Struct, rename="camel"):
    """Both kinds of file in one schema, so that each is parsed once. Other keys are skipped unparsed."""

    format: object = None
    version: object = None
    ranks: msgspec.Raw = msgspec.Raw(b"null")
    trace_events: list[traces.Record] | None = None
    distributed_info: _Job | None = None
    device_properties: list[_Card] = []
    compute_properties: list[_Card] = []  # the same, in 2021
    base_time_nanoseconds: int = 0


def read(path: Path, timeline: int) -> list[RankLog]:
    files = [path]
    if path.is_dir():
        files = [file for file in path.iterdir() if file.name.lower().endswith((".json", ".json.gz"))]
        files = sorted((file for file in files if not file.name.startswith(".")), key=_natural_order)
    logs: dict[int, tuple[Path, RankLog]] = {}
    unranked = []
    for file in files:
        try:
            found = _read_file(file, timeline)
        except _NotAProfile:
            if file == path:
                raise
            continue
        for log in found:
            if _UNSTATED in log.notes:
                unranked.append((file, log))
            elif logs.setdefault(log.rank, (file, log))[1] is not log:
                other = logs[log.rank][0].name
                raise ValueError(
                    f"{other} and {file.name} both hold rank {log.rank}. Give each run its own folder."
                )
    free = (rank for rank in range(len(logs) + len(unranked)) if rank not in logs)
    for file, log in unranked:
        log.rank, log.notes = next(free), log.notes if len(logs) + len(unranked) > 1 else []
        logs[log.rank] = file, log
    if not logs:
        raise ValueError(f"{path} holds no monitor log and no PyTorch profiler trace (*.json, *.json.gz)")
    return [log for _, log in logs.values()]


def _natural_order(file: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name)


def _read_file(file: Path, timeline: int) -> list[RankLog]:
    try:
        document = _parse(_text(file))
        if document.format == FORMAT:
            return _own_logs(document)
        if document.trace_events is None:
            raise _NotAProfile("it is neither a monitor log nor a PyTorch profiler trace")
        job = document.distributed_info or _Job()
        cards = [card.name for card in document.device_properties + document.compute_properties if card.name]
        log = traces.fold(
            document.trace_events,
            timeline,
            rank=job.rank or 0,
            world_size=job.world_size,
            program=file.name,
            origin=origin.recorded(cards[0] if cards else "unnamed hardware", "by the PyTorch profiler"),
            notes=[_UNSTATED] if job.rank is None else [],
            epoch_ns=document.base_time_nanoseconds,
        )
    except _NotAProfile as error:
        raise _NotAProfile(f"Cannot read {file}: {error}") from None
    except (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError) as error:
        raise ValueError(f"Cannot read {file}: {error}") from None
    return [log]


def _text(file: Path) -> str:
    """Kernel names may hold any byte."""
    too_large = ValueError(f"it holds more than the limit of {MAX_FILE_BYTES:,} bytes")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise too_large
    content = bytearray()
    with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
        try:
            while piece := stream.read1(1 << 20):
                content += piece
                if len(content) > MAX_FILE_BYTES:
                    raise too_large
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(
                f"its gzip data is cut off or damaged after byte {len(content):,} ({error})"
            ) from None
    return content.decode("utf-8-sig", errors="replace")


def _parse(text: str) -> _Document:
    try:
        document = msgspec.json.decode(text, type=_Document | list[traces.Record], strict=False)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise ValueError(f"it is cut off at byte {len(text.encode()):,}") from None
        raise ValueError(f"it is not JSON in UTF-8 ({error})") from None
    if isinstance(document, list):  # the oldest traces are a bare list
        return _Document(trace_events=document if any(record.ph for record in document) else None)
    return document


def _own_logs(document: _Document) -> list[RankLog]:
    if document.version != VERSION:
        raise ValueError(f"it is a version {document.version} log, and this release reads version {VERSION}")
    logs = msgspec.json.decode(document.ranks, type=list[RankLog])
    for log in logs:
        if log.origin.startswith("measured: "):  # but no longer here and now
            log.origin = origin.recorded(log.origin.removeprefix("measured: "), log.date)
    return logs
