"""A file or a folder of our logs, or of PyTorch profiler traces, as one log for each rank."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from mlsys_kit.hardware import origin
from mlsys_kit.monitor.log import FINISHED, FORMAT, TIMELINE_FORMAT, VERSION, RankLog
from mlsys_kit.monitor.traces import Record, Trace

PIECE_BYTES = 1 << 19  # what is parsed at once, and so stays in the processor's cache
MAX_HELD_BYTES = 2 << 30  # of a log, or of what a trace has besides its records
_UNSTATED = "Its trace states no rank, so it was numbered by the order of file names."
# As one pattern these would have no fixed start, and a search would take many times as long.
_BARE_LIST, _RECORDS_BEGIN = re.compile(rb"\s*\["), re.compile(rb'"traceEvents"\s*:\s*\[')
_BYTE = r"(?<=byte )\d+"  # in a message of the parser's
_BETWEEN_RECORDS = re.compile(rb'\}\s*(,)\s*\{\s*"')


class _NotAProfile(ValueError):
    """Good JSON that is neither a log nor a trace. A folder may hold such files beside the others."""


class _Job(msgspec.Struct):
    rank: int | None = None
    world_size: int = 1


class _Card(msgspec.Struct):
    name: str = ""


class _Document(msgspec.Struct, rename="camel"):
    """Both kinds of file in one schema. Other keys are skipped unparsed."""

    format: object = None
    version: object = None
    ranks: msgspec.Raw = msgspec.Raw(b"null")
    trace_events: list[Record] | None = None
    distributed_info: _Job | None = None
    device_properties: list[_Card] = []
    compute_properties: list[_Card] = []  # the same, in 2021
    base_time_nanoseconds: int = 0


_decode = msgspec.json.Decoder(_Document | list[Record], strict=False).decode


def read(path: Path, timeline: int) -> tuple[list[RankLog], set[Path]]:
    """The logs, and the files that held them."""
    files = [path]
    if path.is_dir():
        files = [file for file in path.iterdir() if file.name.lower().endswith((".json", ".json.gz"))]
        files = sorted((file for file in files if not file.name.startswith(".")), key=_natural_order)
    found = []
    for file in files:
        try:
            found += [(file, log) for log in _read_file(file, timeline)]
        except (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError) as error:
            if file == path or not isinstance(error, _NotAProfile):
                raise ValueError(f"Cannot read {file}: {error}") from None
    if not found:
        raise ValueError(f"{path} holds no monitor log and no PyTorch profiler trace (*.json, *.json.gz)")
    _check_one_run([(file, log) for file, log in found if _UNSTATED not in log.notes])
    logs = [log for _, log in found]
    stated = {log.rank for log in logs if _UNSTATED not in log.notes}
    free = (rank for rank in range(len(logs)) if rank not in stated)
    for log in logs:
        if _UNSTATED in log.notes:
            log.rank, log.notes = next(free), log.notes if len(logs) > 1 else []
    return logs, {file for file, _ in found}


def _natural_order(file: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name)


def _check_one_run(found: list[tuple[Path, RankLog]]) -> None:
    holders: dict[int, Path] = {}
    for file, log in found:
        if holders.setdefault(log.rank, file) != file:
            raise ValueError(
                f"{holders[log.rank].name} and {file.name} both hold rank {log.rank}. "
                "Give each run its own folder."
            )
    # A rank that ends early may never have learned the world size.
    sizes = {log.world_size: file for file, log in found if log.ending == FINISHED}
    if len(sizes) > 1:
        which = " and ".join(f"{file.name} is from a run of {size}" for size, file in sizes.items())
        raise ValueError(f"{which} ranks. Give each run its own folder.")


def _read_file(file: Path, timeline: int) -> list[RankLog]:
    trace = Trace()
    document = _parse(file, trace)
    if document.format == FORMAT:
        return _own_logs(document)
    if document.format == TIMELINE_FORMAT:
        raise _NotAProfile("it is a timeline for Perfetto; load the run's log")
    if document.trace_events is None:
        raise _NotAProfile("it is neither a monitor log nor a PyTorch profiler trace")
    trace.add(document.trace_events)
    job = document.distributed_info or _Job()
    cards = [card.name for card in document.device_properties + document.compute_properties if card.name]
    log = trace.fold(
        timeline,
        rank=job.rank or 0,
        world_size=job.world_size,
        program=file.name,
        origin=origin.recorded(cards[0] if cards else "unnamed hardware", "by the PyTorch profiler"),
        notes=[_UNSTATED] if job.rank is None else [],
        epoch_ns=document.base_time_nanoseconds,
    )
    return [log]


def _parse(file: Path, trace: Trace) -> _Document:
    """Records go to `trace` a piece at a time, so its text is never held whole. The rest is returned."""
    held, taken_bytes, retry_bytes = bytearray(), 0, 0
    for piece in _pieces(file):
        held += piece
        if len(held) > MAX_HELD_BYTES:
            raise ValueError(
                f"it holds more than the limit of {MAX_HELD_BYTES:,} bytes besides trace records"
            )
        if len(held) > max(retry_bytes, PIECE_BYTES // 2):
            taken = _take_records(held, trace)
            taken_bytes, retry_bytes = taken_bytes + taken, 0 if taken else 2 * len(held)
    text = held.decode("utf-8-sig", errors="replace")  # a kernel's name may hold any byte
    try:
        document = _decode(text)
    except msgspec.ValidationError as error:
        if b'"ph"' not in held and FORMAT.encode() not in held:
            return _Document()
        raise ValueError(_moved(r"(?<=\[)\d+(?=\])", trace.records, error)) from None
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise ValueError(f"it is cut off at byte {taken_bytes + len(held):,}") from None
        cause = _moved(_BYTE, taken_bytes, error)
        at = int(found[0]) if (found := re.search(_BYTE, str(error))) else 0
        near = text.encode()[max(at - 20, 0) : at + 20].decode(errors="ignore")
        raise ValueError(f"it is not JSON in UTF-8 ({cause}), near {near!r}") from None
    if isinstance(document, list):  # the oldest traces are a bare list
        return _Document(trace_events=document if any(record.ph for record in document) else None)
    return document


def _take_records(held: bytearray, trace: Trace) -> int:
    """Move whole records from the text to `trace`, and return their bytes.

    The cut is a guess, which the parser checks: text that ends inside a name or a record is no list.
    """
    begin = _BARE_LIST.match(held) or _RECORDS_BEGIN.search(held)
    cut = begin and _BETWEEN_RECORDS.search(held, max(begin.end(), len(held) - PIECE_BYTES // 32))
    if not begin or not cut:
        return 0
    first, last = begin.end(), cut.start(1)
    try:
        records = trace.parse(f"[{held[first:last].decode(errors='replace')}]")
    except msgspec.DecodeError:
        return 0
    trace.add(records)
    del held[first : last + 1]
    return last + 1 - first


def _moved(number: str, by: int, error: Exception) -> str:
    """The parser counts from the start of what was left for it."""
    return re.sub(number, lambda found: str(int(found[0]) + by), str(error), count=1)


def _pieces(file: Path) -> Iterator[bytes]:
    size_bytes = 0
    with file.open("rb") as raw:
        # A browser may unpack a download and keep its name, so the name does not decide.
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            while piece := stream.read1(PIECE_BYTES):
                if not size_bytes and b"\0" in piece[:64]:  # a checkpoint, say, which may be huge
                    raise ValueError("it is not JSON in UTF-8, but binary data or UTF-16")
                size_bytes += len(piece)
                yield piece
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(
                f"its gzip data is cut off or damaged after byte {size_bytes:,} ({error})"
            ) from None


def _own_logs(document: _Document) -> list[RankLog]:
    if document.version != VERSION:
        raise ValueError(
            f"it is a version {document.version!r} log, and this release reads version {VERSION}"
        )
    logs = msgspec.json.decode(document.ranks, type=list[RankLog])
    for log in logs:
        log.origin = origin.as_recorded(log.origin, log.date)
    return logs
