"""Changes log levels in a running program: edit LEVELS and save. Works in any program."""

import logging

from hotplug import while_live

# For example {"urllib3": "DEBUG", "sqlalchemy.engine": "INFO"}; "" is the root logger.
LEVELS = {}

if unknown := set(LEVELS.values()) - logging.getLevelNamesMapping().keys():
    raise ValueError(f"unknown log levels: {unknown}")  # the previous levels stay in force


@while_live
def levels():
    before = {name: logging.getLogger(name).level for name in LEVELS}
    for name, level in LEVELS.items():
        logging.getLogger(name).setLevel(level)
    yield
    for name, level in before.items():
        logging.getLogger(name).setLevel(level)
