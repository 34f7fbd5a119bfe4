"""What adoption knows of particular programs, and could not learn from their managers."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

START_HOOKS = {
    "datasette": {
        "asgi_wrapper",
        "prepare_connection",
        "prepare_jinja2_environment",
        "publish_subcommand",
        "register_actions",
        "register_commands",
        "register_events",
        "register_output_renderer",
        "register_permissions",
        "register_routes",
        "startup",
    },
    "llm": {"register_commands"},
    "pylsp": {
        "pylsp_commands",
        "pylsp_dispatchers",
        "pylsp_experimental_capabilities",
        "pylsp_initialize",
        "pylsp_initialized",
        "pylsp_settings",
    },
    "pytest": {
        "pytest_cmdline_main",
        "pytest_collection",
        "pytest_collection_finish",
        "pytest_collection_modifyitems",
        "pytest_generate_tests",
        "pytest_load_initial_conftests",
        "pytest_report_header",
        "pytest_runtestloop",
        "pytest_sessionstart",
    },
    "tox": {"tox_add_core_config", "tox_add_option", "tox_extend_envs", "tox_register_tox_env"},
}
"""By project, these are the hooks that the program calls as it sets itself up, and not again."""


def unused_parts(project: str, plugin: object) -> Iterator[str]:
    """Yield a warning for what a program reads only from the plugins that it registers itself."""
    if project != "pytest" or type(plugin) is not ModuleType:
        return
    names = [
        name
        for name, value in list(vars(plugin).items())
        if name == "pytest_plugins" or type(value).__name__ == "FixtureFunctionDefinition"
    ]
    if names:
        yield (
            f"pytest takes no fixtures or `pytest_plugins` from a hot plugin; "
            f"move {', '.join(names)} to a conftest.py"
        )
