"""Compares a requirement of the form `name @ URL` with where a package was installed from.

Installers record that in `direct_url.json` (PEP 610).
"""

from __future__ import annotations

import json
import os
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit


def is_from(url: str, direct_url: str | bytes | None) -> bool:
    """Whether a package with this `direct_url.json`, or with none, is the one that `url` names."""
    try:
        return bool(direct_url) and _matches(url, json.loads(direct_url or ""))
    except (ValueError, KeyError, TypeError, AttributeError):
        return False  # The file is not as PEP 610 says, so it proves nothing.


def _matches(url: str, record: dict[str, Any]) -> bool:
    url, _, fragment = url.partition("#")
    options = dict(parse_qsl(fragment))
    if options.get("subdirectory", "").strip("/") != record.get("subdirectory", "").strip("/"):
        return False
    if "vcs_info" in record:
        url, revision = _split_revision(url.removeprefix(f"{record['vcs_info']['vcs']}+"))
        if not _is_revision(revision, record["vcs_info"]):
            return False
    hashes = record.get("archive_info", {}).get("hashes", {})
    if any(options.get(name, value) != value for name, value in hashes.items()):
        return False
    return _place(url) == _place(record["url"])


def _split_revision(url: str) -> tuple[str, str]:
    """The revision follows an `@` in the path. One before the path ends a user's name."""
    if "@" not in urlsplit(url).path:
        return url, ""
    repository, _, revision = url.rpartition("@")
    return repository, unquote(revision)


def _is_revision(revision: str, installed: dict[str, str]) -> bool:
    is_commit = len(revision) >= 7 and installed["commit_id"].startswith(revision)
    return is_commit or revision == installed.get("requested_revision", "")


def _place(url: str) -> tuple[object, ...]:
    """What two spellings of one URL share. Installers leave passwords and tokens out."""
    parts = urlsplit(url)
    path = unquote(parts.path).rstrip("/")
    if parts.scheme in ("file", ""):
        return (os.path.realpath(path),)
    return parts.scheme, parts.hostname, parts.port, path.removesuffix(".git")
