"""`Secret`: text that shows itself only when it is asked to."""

from __future__ import annotations

import hmac
from typing import Any, NoReturn, final

from hotplug.base import redaction


@final
class Secret:
    """A password or key in a plugin's configuration. Only `reveal()` gives its text."""

    __slots__ = ("_text", "reference")

    def __init__(self, text: str, reference: dict[str, str] | None = None) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a Secret holds text, and got {type(text).__name__}")
        redaction.conceal(text)
        self._text = text
        self.reference = reference
        """Where it came from, as the file says it: `{"env": NAME}` or `{"file": PATH}`."""

    def reveal(self) -> str:
        return self._text

    def __repr__(self) -> str:
        source = "".join(f"{kind}={name!r}" for kind, name in (self.reference or {}).items())
        return f"Secret({source or '...'})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Secret):
            return NotImplemented
        return hmac.compare_digest(*(s._text.encode(errors="surrogatepass") for s in (self, other)))

    def __hash__(self) -> int:
        return hash(self._text)

    def __copy__(self) -> Secret:
        return self

    def __deepcopy__(self, memo: object) -> Secret:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Secret cannot be pickled; pass `reveal()` if its text is to be sent")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        """Let a pydantic model have such a field. The model dumps it as its `repr`."""
        dump = {"type": "function-plain", "function": repr, "when_used": "json"}
        return {"type": "is-instance", "cls": cls, "serialization": dump}
