"""How the results of `trace`, `top`, `stacks` and `memory` look in a terminal."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType

from hotplug.base.log import short_path
from hotplug.base.paths import in_stdlib
from hotplug.base.text import counted
from hotplug.cli import output

_MAX_NAMES = 4
_TOP_LINES = 8
_MEMORY_LINES = 15

Json = dict[str, Any]


def show(view: RenderableType) -> None:
    """Print a view without the spaces that pad its tables."""
    console = output.console()
    if console.is_terminal:
        console.print(view)
        return
    with console.capture() as captured:
        console.print(view)
    output.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def call(traced: Json, process: str) -> Iterator[str]:
    """One traced call: its heading, caller, values, tree and lines."""
    clock = f"{_clock(traced['time'])}.{int(traced['time'] % 1 * 1000):03}"
    task = traced["task"] and f"task {traced['task']}"
    who = _one_line(", ".join(filter(None, [traced["thread"], task, process])))
    ending = {"unfinished": " and not finished", "closed": " until it was closed"}
    took = _time(traced["ms"]) + ending.get(traced["outcome"], "")
    yield _joined(clock, traced["target"], took, _place(traced), _owner(traced), f"({who})")
    for index, caller in enumerate(traced["callers"][:3]):
        words = "       from" if index else "called from"
        yield "  " + _joined(f"{words} {_place(caller)} in {caller['function']}", _owner(caller))
    if "args" in traced:
        given = ", ".join(f"{name}={value}" for name, value in traced["args"].items())
        yield f"  arguments   {_one_line(given) or 'none'}"
    if traced.get("result") is not None:
        yield f"  returned    {_one_line(traced['result'])}"
    if traced["outcome"] == "raised":
        yield f"  raised      {_one_line(traced['error'] or 'an exception')}"
    yield from _tree(traced["calls"], 0)
    if traced["truncated"]:
        yield f"  {'':>9}  ... more calls, beyond --depth or the size of a tree"
    yield from _timed_lines(traced.get("lines", ()))


def _tree(nodes: list[Json], depth: int) -> Iterator[str]:
    for node in nodes:
        kind = node["kind"]
        name = _one_line(node["function"])
        name = f"{kind} {name}" if kind in ("span", "hook point") else name
        times = f" x{node['count']:,}" if node["count"] > 1 else ""
        errors = f"raised x{node['errors']:,}" if node["errors"] > 1 else "raised" * node["errors"]
        at = f"(from line {node['from_line']})" if node["from_line"] else ""
        details = _joined(name + times, errors, _place(node), _owner(node), at)
        if kind == "await":
            text = _one_line(node["text"].strip())
            details = _joined(name + times, f"(line {node['line']}: {text})" if text else at)
        yield f"  {_time(node['ms']):>9}  {'  ' * depth}{details}"
        yield from _tree(node["calls"], depth + 1)


def _timed_lines(lines: Sequence[Json]) -> Iterator[str]:
    current = None
    for line in lines:
        if current != (current := (line["file"], line["function"], line["generation"])):
            yield f"  lines of {line['function']} in {_path(line['file'])}"
        hits = f"x{line['hits']:,}"
        yield f"  {_time(line['ms']):>9} {hits:>7} {line['line']:>5}  {line['text']}"


def top(snapshot: Json, name: str, height: int | None = None) -> RenderableType:
    """Show one snapshot. Given a height, count the rows that do not fit in it."""
    processes = len(snapshot["pids"])
    title = f"{name}  {_clock(snapshot['time'])}  last {snapshot['seconds']:.1f} s"
    title += f", {processes} processes" if processes > 1 else ""
    lines, hooks = snapshot["lines"][:_TOP_LINES], snapshot["hooks"]
    stuck = list(map(_stuck, snapshot["stuck"][:_TOP_LINES]))
    room = len(hooks) if height is None else max(height - len(lines) - len(stuck) - 7, 3)
    numbers = ("gen", "calls/s", "p50", "p99", "errors", "busy", "under way")
    table = output.table("hook point", "plugin", *numbers, right=numbers)
    for row in hooks[:room]:
        rate = row["calls_per_second"]
        figures = f"{rate:,.{rate < 100:d}f}", _time(row["p50_ms"]), _time(row["p99_ms"])
        cells = (row["hook"], row["plugin"], row["generation"], *figures)
        errors = output.text(f"{row['errors']:,}", "red" if row["errors"] else "")
        table.add_row(
            *map(output.text, cells), errors, f"{row['share']:.0%}", f"{row.get('under_way', 0):,}"
        )
    mode = output.text(snapshot["mode"]).plain
    hot = output.table(mode, "hottest lines", "plugin", "", right=(mode,))
    for line in lines:
        where = (_place(line), line["plugin"] or "", line["text"][:60])
        hot.add_row(f"{line['share']:.1%}", *map(output.text, where))
    more = [f"... and {len(hooks) - room:,} more"] if len(hooks) > room else []
    calls = table if hooks else "no plugin answers a hook point"
    busiest = hot if lines else "no line was busy"
    return Group(output.text(title, "bold"), calls, *more, *stuck, "", busiest)


def _stuck(row: Json) -> RenderableType:
    calls = f"{counted(row['calls'], 'call')} of {row['hook']} on generation {row['generation']}"
    where = f"{_place(row)}  {row['text'][:60]}"
    return output.text(f"{row['plugin']}: stuck: {calls}, at {where}", "red")


def stacks(host: Json) -> RenderableType:
    threads = [thread for thread in host["threads"] if not thread["own"]]
    parts = [*_grouped("thread", threads)]
    for noun in ("task", "greenlet"):
        parts += _grouped(noun, host.get(f"{noun}s", []))
        if more := host.get(f"more_{noun}s"):
            parts += ["", f"... and {counted(more, f'more {noun}')}"]
    if own := len(host["threads"]) - len(threads):
        parts += ["", f"and {counted(own, 'thread')} of hotplug's own"]
    return Group(*parts)


def _grouped(noun: str, stacked: list[Json]) -> Iterator[RenderableType]:
    """Show threads, tasks or greenlets. Those that have the same stack are shown together, once."""
    groups: dict[tuple[str, ...], list[Json]] = {}
    for each in stacked:
        groups.setdefault(tuple(map(_frame, each["frames"])), []).append(each)
    for frames, same in groups.items():
        names = [_one_line(each["name"]) for each in same[:_MAX_NAMES]]
        names += ["..."] * (len(same) > _MAX_NAMES)
        heading = f"{counted(len(same), noun)}:" if len(same) > 1 else noun
        state = " (running)" if same[0].get("state") == "running" else ""
        yield ""
        yield output.text(f"{heading} {', '.join(names)}{state}", "bold")
        yield output.text("\n".join(frames) or "  (in none of the program's code)")


def _frame(frame: Json) -> str:
    if frame["kind"] == "span":
        return f"  span {_one_line(frame['function'])}"
    where = f"{_place(frame)} in {frame['function']}" if frame["file"] else frame["function"]
    lines = [f"  {_joined(where, _owner(frame))}"]
    lines += [f"    {frame['text']}"] * bool(frame["text"])
    for name, value in frame.get("locals", {}).items():
        lines.append(
            _one_line(f"      ... {value}" if name == "..." else f"      {name} = {value}")
        )
    return "\n".join(lines)


def memory(host: Json) -> RenderableType:
    growth = _growth(host["growth"]) if host["growth"] else ()
    return Group(*growth, *map(output.text, _trim(host["trim"]) if host["trim"] else ()))


def _growth(growth: Json) -> Iterator[RenderableType]:
    grown = f"{_size(growth['bytes'])} allocated in {growth['seconds']:.1f} s and still in use"
    yield grown + _resident(growth)
    plugins = output.table("growth", "plugin", right=("growth",))
    for row in growth["plugins"]:
        plugins.add_row(_size(row["bytes"]), output.text(row["plugin"] or "(the program)"))
    lines = output.table("growth", "blocks", "line", "plugin", "", right=("growth", "blocks"))
    for row in growth["lines"][:_MEMORY_LINES]:
        cells = (_place(row), row["plugin"] or "", row["text"][:70])
        lines.add_row(_size(row["bytes"]), f"{row['blocks']:,}", *map(output.text, cells))
    if growth["lines"]:
        yield from ("", plugins, "", lines)
    yield from map(output.text, growth["notes"])


def _trim(trim: Json) -> Iterator[str]:
    freed = "an unknown amount" if trim["freed_bytes"] is None else _size(trim["freed_bytes"])
    yield f"gave {freed} back to the system{_resident(trim)}"
    yield f"  collected {counted(trim['collected'], 'unreachable object')}"
    yield from (f"  {note}" for note in trim["notes"])
    if trim["torch_bytes"] is not None:
        yield f"  torch's cache gave back {_size(trim['torch_bytes'])} of device memory"


def _resident(figures: Json) -> str:
    before, after = figures["rss_before"], figures["rss_after"]
    return f"; resident {_size(before)} -> {_size(after)}" if before and after else ""


def _joined(*parts: str) -> str:
    return "  ".join(filter(None, parts))


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _path(file: str) -> str:
    return _one_line(in_stdlib(file) or short_path(file).rpartition("/site-packages/")[2])


def _place(found: Json) -> str:
    return f"{_path(found['file'])}:{found['line']}" if found["file"] else ""


def _owner(found: Json) -> str:
    return f"[{found['plugin']}, generation {found['generation']}]" if found["plugin"] else ""


def _clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def _time(ms: float | None) -> str:
    if ms is None:
        return "-"
    value, unit = (ms / 1000, "s") if ms >= 1000 else (ms, "ms") if ms >= 1 else (ms * 1000, "us")
    return f"{value:.{(value < 100) + (value < 10)}f} {unit}"


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            return f"{size:.{unit != 'B':d}f} {unit}"
        size /= 1024
    return f"{size:.2f} GiB"
