"""Fuzz one parser with atheris: `python fuzz/run.py manifest -max_total_time=180`.

Further arguments go to libFuzzer. The corpus and any failing input are kept in build/fuzz/PARSER/;
give such a file as an argument to replay it.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hotplug", "tomllib", "packaging"]):
    import tomllib  # noqa: F401 - the parsers import these late, which would leave them unseen

    import packaging.requirements  # noqa: F401

    from parsers import PARSERS


def prepare(name: str) -> Path:
    folder = Path(__file__).parent.parent / "build" / "fuzz" / name
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(PARSERS[name].samples):
        (folder / "corpus" / f"sample-{number}").write_bytes(sample)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word[:64]) for word in PARSERS[name].words)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    return folder


def main() -> None:
    program, name, *options = sys.argv if len(sys.argv) > 1 else ["", ""]
    if name not in PARSERS:
        sys.exit(f"{__doc__}\nThe parsers are {', '.join(PARSERS)}.")
    folder = prepare(name)
    if all(option.startswith("-") for option in options):
        options.append(str(folder / "corpus"))
    defaults = [f"-dict={folder}/words", f"-artifact_prefix={folder}/", "-timeout=20"]
    atheris.Setup([program, *defaults, *options], PARSERS[name].check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
