"""What must hold for each parser, whatever bytes it is given. The fuzzer and the tests share it."""

from parsers import configuration, messages, patches, plugin_files, stored

PARSERS = {
    name: parser
    for module in (plugin_files, configuration, patches, stored, messages)
    for name, parser in module.PARSERS.items()
}
