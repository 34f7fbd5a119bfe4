"""`hotplug sign`."""

from __future__ import annotations

import os

import click

from hotplug.base import log
from hotplug.base.errors import UsageError
from hotplug.cli import output, remote
from hotplug.host.state import settings
from hotplug.sources.signing.manifest import MANIFEST, SIGNATURE
from hotplug.sources.signing.sign import publish


@click.command(short_help="Sign a plugins folder as a release.")
@click.option(
    "--key",
    required=True,
    type=click.Path(exists=True, dir_okay=False),
    metavar="KEY",
    help="A private SSH key, or the public key of one that ssh-agent holds.",
)
@remote.json_option
@click.argument("folder", required=False, metavar="[DIR]")
def sign(key: str, as_json: bool, folder: str | None) -> None:
    """Write SHA256SUMS and SHA256SUMS.sig in DIR, for hosts that run with --allowed-signers.

    DIR is the plugins folder unless given.

    \b
    Example:
      hotplug sign --key ~/.ssh/id_ed25519 plugins
    """
    folder = folder or _plugins_folder()
    if not os.path.isdir(folder):
        raise UsageError(f"{folder} is not a folder; give the plugins folder as DIR")
    files = publish(folder, key)
    manifest, signature = (os.path.join(folder, name) for name in (MANIFEST, SIGNATURE))
    if as_json:
        output.print_json({"manifest": manifest, "signature": signature, "files": files})
    else:
        count = f"{len(files):,} file{'' if len(files) == 1 else 's'}"
        output.echo(f"signed {count}: wrote {manifest} and {signature}")


def _plugins_folder() -> str:
    folders = settings.resolve({}).plugins
    if len(folders) != 1:
        raise UsageError(f"the settings name {len(folders)} plugins folders; give one as DIR")
    return log.short_path(folders[0])
