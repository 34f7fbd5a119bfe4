"""What the tracer remembers of a frame that has not ended."""

from __future__ import annotations

from time import perf_counter
from types import CodeType

from hotplug.instruments.builtin.trace.records import CallNode, CallRecord, CodeLocation

_MAX_ROWS = (400, 300, 200)
"""At each level, the size at which a tree stops growing, so that no branch takes all the rows."""
NOWHERE = -(2**30)
"""An offset that is far from every instruction."""


class FrameState:
    """The state of one frame of a traced call.

    A hidden frame has no node. Its callees go under the `parent` that it took from its caller.
    """

    __slots__ = (
        *("at", "c_began", "c_node", "call", "callee", "code", "depth", "in_library", "is_claimed"),
        *("is_root", "line", "lines", "node", "parent", "since", "since_line", "spans"),
        *("awaiting", "awaiting_since", "callee_suspended_at"),
    )

    def __init__(self, call: CallRecord, code: CodeType, node: CallNode | None, depth: int) -> None:
        self.call, self.code, self.node, self.depth = call, code, node, depth
        self.parent = node
        """The node that its callees go under, or `None` if they are left out."""
        self.is_root = node is call.root
        self.is_claimed = False
        self.in_library = 0
        """How many frames of libraries lead here without a break."""
        self.callee: CodeType | None = None
        """The code that it is about to call, or called last."""
        self.at: int | None = None
        self.lines: dict[int, list[float]] | None = None
        self.line: list[float] | None = None
        self.c_node: CallNode | None = None
        self.since: float | None = None
        self.since_line = self.c_began = self.awaiting_since = 0.0
        self.awaiting: CallNode | None = None
        """The row of the `await` at which it is suspended."""
        self.callee_suspended_at = NOWHERE
        """Its instruction at the moment when a callee that has a row was suspended."""
        self.spans: tuple[tuple[CallNode, float], ...] = ()
        """For each span that it has open: the `parent` from before, and when the span began."""

    @property
    def calls_plugins(self) -> bool:
        """Whether its callees are the implementations of a traced hook point."""
        return self.depth == 0 and self.call.root.kind == "hook point"

    def attach(self, key: object, node: CallNode) -> CallNode | None:
        """Add a callee to the tree, if there is room."""
        limit = _MAX_ROWS[min(self.depth, len(_MAX_ROWS) - 1)]
        if self.call.rows[node.kind == "c"] >= limit or self.parent is None:
            self.call.is_cut = True
            return None
        self.call.rows[node.kind == "c"] += 1
        self.parent.children[key] = node
        return node

    def open_span(self, name: str, at: int | None) -> None:
        if (outer := self.parent) is not None:
            key = ("span", name, at)
            node = outer.children.get(key) or self.attach(
                key, CallNode("span", CodeLocation(name), at)
            )
            self.spans += ((outer, perf_counter()),)
            self.parent = node or outer

    def close_span(self) -> None:
        if self.spans:
            (outer, began), self.spans = self.spans[-1], self.spans[:-1]
            if self.parent is not None and self.parent is not outer:
                self.parent.count += 1
                self.parent.seconds += perf_counter() - began
            self.parent = outer

    def start_clock(self) -> None:
        self.since = self.since_line = perf_counter()

    def end_await(self, now: float) -> None:
        if (row := self.awaiting) is not None:
            row.count += 1
            row.seconds += now - self.awaiting_since
            self.awaiting = None

    def stop_clock(self, now: float) -> None:
        self.end_await(now)
        if self.node is not None and self.since is not None:
            self.node.seconds += now - self.since
            if self.line is not None:
                self.line[1] += now - self.since_line
        self.since = None
