"""Writes the generated pages of docs/reference/: `python docs/generate [--check] [NAME]...`.

Each other module here that defines `render()` gives one page, which begins with its title.
"""

import argparse
import importlib
import sys
from pathlib import Path

HERE = Path(__file__).parent
NOTICE = "<!-- Generated from the source. Edit that, then run: python docs/generate -->"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=sorted(path.stem for path in HERE.glob("[a-z]*.py")))
parser.add_argument("--check", action="store_true", help="Write nothing, and fail if a page is out of date.")
options, stale = parser.parse_args(), []
for name in options.names:
    if render := getattr(importlib.import_module(name.replace("-", "_")), "render", None):
        title, _, body = render().partition("\n")
        page, text = HERE.parent / "reference" / f"{name.replace('_', '-')}.md", f"{title}\n\n{NOTICE}\n{body}"
        if not options.check:
            page.write_text(text, encoding="utf-8")
        elif not page.exists() or page.read_text(encoding="utf-8") != text:
            stale.append(page.name)
if stale:
    sys.exit(f"Out of date: {', '.join(stale)}. Run: python docs/generate")
