"""Sphinx's settings for `make docs`.

The source folder is the whole repository, so a link that leaves docs/ is the same as on GitHub.
"""

import sys
from pathlib import Path

from onav import __version__

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

project = "onav"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "docs.site.extension"]

root_doc = "docs/index"
include_patterns = ["docs/*.md", "README.md", "CHANGELOG.md", "tests/data/README.md"]
# Sphinx would otherwise search every folder of a clone, with its datasets and runs.
exclude_patterns = sorted(
    path.name for path in ROOT.iterdir() if path.is_dir() and path.name not in ("docs", "tests")
)

# Headings get GitHub's anchors.
myst_heading_anchors = 4
myst_enable_extensions = ["deflist"]
# Smart quotes would turn the two hyphens of an option into a dash.
smartquotes = False

# Docstrings put code between single backticks, as Markdown does.
default_role = "literal"
add_module_names = False
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
toc_object_entries = False

html_theme = "furo"
html_title = f"onav {release}"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_extra_path = ["index.html"]
html_copy_source = False
html_show_copyright = False
html_use_index = False
