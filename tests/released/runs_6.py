"""The runs behind the files in `format_6/`. Changing one means recording it again."""

from pathlib import Path

from released import runs_4

FOLDER = Path(__file__).parent / "format_6"
RUNS = runs_4.RUNS
