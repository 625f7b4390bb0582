"""The README's first command, with the binary under test in the place of a release build."""

import shutil
from pathlib import Path

REPOSITORY = Path(__file__).parent.parent
BUILD = "cargo run --release --"


def test_the_first_command_reads_through_the_cache(forebay):
    command = next(line for line in (REPOSITORY / "README.md").read_text().splitlines() if line.startswith(BUILD))
    shutil.copytree(REPOSITORY / "docs", forebay.home / "docs")
    result = forebay.shell(command.replace(BUILD, "forebay"))
    assert result.stdout == forebay.shell(command.split(" -- ")[-1]).stdout
    assert "never touched" not in result.stderr
