"""Sphinx's settings. The site is built from the repository's root, so links work in both."""

import inspect
import re
import shutil
from pathlib import Path

import gradpipe

project, release = "gradpipe", gradpipe.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_inline_tabs"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
html_theme, html_title, html_show_copyright = "furo", "gradpipe", False
html_static_path, html_css_files = ["style"], ["wide.css"]
myst_heading_anchors = 3

default_role = "py:obj"
nitpicky, nitpick_ignore_regex = True, [("py:class", ".*")]  # Types in annotations are no links.
add_module_names = False
autodoc_default_options = {"members": True, "inherited-members": True}
autodoc_inherit_docstrings, autodoc_member_order, autodoc_typehints = False, "bysource", "none"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

# What frameworks and gradpipe call on layers, and users do not.
HOOKS = {"embed", "request", "rows_for", "get_config", "get_extra_state", "load_own_variables"}
HOOKS |= {"count_params", "on_train_batch_end", "set_weights", "shaped"}


def skip_member(app, what, name, member, skip, options):
    """Show what gradpipe defines, and a processor's protocol only on the base class."""
    if what == "module":
        return None
    function = getattr(member, "fget", member)
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    shown = app.env.current_document.autodoc_class
    own = inspect.isroutine(function) and "gradpipe" in str(getattr(function, "__module__", ""))
    return skip or not own or name in HOOKS or (owner == "GradientProcessor" != shown)


def hide_constructor(app, what, name, member, options, signature, annotation):
    """Users are handed these, and never make them."""
    handed = gradpipe.Context, gradpipe.Gradients, gradpipe.Health, gradpipe.Ops
    return ("", None) if member in handed else None


def find_name(app, env, node, text):
    """A docstring's `name` may be that of an enclosing package, or a method of every table."""
    domain, parts = env.domains["py"], (node.get("py:module") or "").split(".")
    for scope in [*(parts[:end] for end in range(len(parts), 0, -1)), ["gradpipe", "Table"]]:
        name = ".".join([*scope, node["reftarget"]])
        if node["reftype"] == "obj" and name in domain.objects:
            return domain.resolve_xref(env, node["refdoc"], app.builder, "obj", name, node, text)
    return None


def adapt_page(app, page, source):
    """The README's table of pages is the menu, and code for one framework goes in a tab."""
    block = r"```python\n# (PyTorch|Keras)\n(.*?)```"
    source[0] = re.sub(block, r"````{tab} \1\n```python\n\2```\n````", source[0], flags=re.DOTALL)
    if page == root_doc:
        pages = re.findall(r"^\| \[(.+?)\]\((\S+)\.md\)", source[0], re.MULTILINE)
        menu = "".join(f"{title} <{path}>\n" for title, path in pages)
        source[0] += f"\n```{{toctree}}\n:hidden:\n{menu}```\n"
    if page == "docs/api":
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\napi/*\n```\n"


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir) / f"{root_doc}.html", Path(app.outdir) / "index.html")


def setup(app):
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-signature", hide_constructor)
    app.connect("missing-reference", find_name)
    app.connect("source-read", adapt_page)
    app.connect("build-finished", add_index)
