"""Renders the Jinja templates. Every value is escaped: as HTML for a page, and as Markdown for the model card."""

import html
import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from qtool.evaluation.grade import summary_lines
from qtool.pages import phrases
from qtool.version import VERSION


def render(template: str, **values: Any) -> str:
    is_page = template.endswith(".html")
    environment = Environment(
        loader=PackageLoader("qtool.pages"),
        autoescape=is_page,
        finalize=_page_text if is_page else _markdown_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(say=phrases, summary_lines=summary_lines, version=VERSION)
    return environment.get_template(template).render(**values)


def _page_text(value: object) -> str:
    return value if isinstance(value, Markup) else phrases.printable(str(value))


def _markdown_text(value: object) -> str:
    if isinstance(value, Markup):
        return value
    line = " ".join(phrases.printable(str(value)).split())
    # An underscore within a word is no markup, and tensors' names are full of them.
    escaped = re.sub(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", line)
    return html.escape(escaped, quote=False)
