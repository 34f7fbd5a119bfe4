"""A spawned worker's side: starts its host once multiprocessing has imported the main module.

The main module may itself call `hotplug.start()`. That starts the same host a little sooner.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
from typing import Any

from hotplug.api import default
from hotplug.api.host import Host
from hotplug.base import log
from hotplug.workers import spawn


def expect(spawner: Any, data: bytes) -> None:
    shipment: spawn.Shipment = pickle.loads(data)
    spawn.expected[:] = shipment.parcels
    if shipment.logs_to_stderr:
        log.to_stderr()
    parcel = next((parcel for parcel in shipment.parcels if parcel.is_default), None)
    prepare = spawner.prepare

    def prepare_and_start(preparation: Any) -> None:
        spawner.prepare = prepare
        if parcel is None:
            prepare(preparation)
            return
        host = default.inherit(parcel.settings)
        prepare(preparation)
        for name in shipment.main_names:
            sys.modules.setdefault(name, sys.modules["__main__"])
        _add_decryptors(host, parcel)
        default.start_inherited()

    spawner.prepare = prepare_and_start


def _add_decryptors(host: Host, parcel: spawn.Parcel) -> None:
    for pickled in parcel.decryptors:
        with contextlib.suppress(pickle.UnpicklingError, AttributeError, ImportError):
            suffix, function, key = pickle.loads(pickled)
            if suffix in host._decryptors:
                host.update_key(suffix, key)
            else:
                host.register_decryptor(suffix, function, key)
