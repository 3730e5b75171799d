"""The manual as a site: sphinx-build -W docs build/docs."""

from sm_combined import __version__

project, release = "sm_combined", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
default_role = "py:obj"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
numpydoc_show_class_members = False
html_theme_options = {"page_width": "1150px"}
html_show_copyright = False
