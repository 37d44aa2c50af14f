"""Remake `reference.md` from the docstrings: python docs/reference.py"""

import inspect
import re
import textwrap
from annotationlib import Format
from pathlib import Path

import eorlab
from eorlab_dashboard import Lab
from eorlab_dashboard.export import save_figure

PAGE = Path(__file__).with_suffix(".md")
OPENING = """# Reference

This page lists every public name, with the same text that `help(eorlab.load)` shows in Python. The examples assume
`import eorlab` and `import numpy as np`. For a command's options, run it with `--help`.

`python docs/reference.py` makes this page from the docstrings, so make any change there."""
# By the folder that a name is defined in. Whatever is in none of them comes first.
CHAPTERS = {
    "": "Lightcones and basics",
    "io": "Files",
    "analysis": "Statistics",
    "statistics": "Statistics",
    "scattering": "Scattering",
    "synthesis": "Synthesis",
    "validation": "Validation",
    "simulation": "The simulator",
    "telescope": "The telescope",
    "recovery": "Recovery",
    "inference": "Inference",
    "eorlab_dashboard": "The app and its figures",
}
LISTS = ("Parameters", "Attributes", "Returns", "Yields", "Raises")


def get_public_names():
    names = {f"eorlab.{name}": getattr(eorlab, name) for name in sorted(eorlab.__all__, key=str.lower)}
    names |= {"eorlab_dashboard.Lab": Lab, "eorlab_dashboard.export.save_figure": save_figure}
    return {name: member for name, member in names.items() if not name.endswith("__")}


def get_chapter(documented):
    return next((CHAPTERS[part] for part in documented.__module__.split(".")[:2] if part in CHAPTERS), CHAPTERS[""])


def format_signature(name, documented):
    """How it is called, without the types. Settings take their fields as keywords, and an error takes a message."""
    if inspect.isclass(documented) and issubclass(documented, Exception):
        return name
    parameters = inspect.signature(documented, annotation_format=Format.STRING).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def join_lines(text):
    return " ".join(text.split())


def as_list(text):
    entries = re.findall(r"^(\S.*)\n?((?:^ +.*\n?|^\n)*)", text, re.M)
    lines = []
    for head, words in entries:
        name, _, documented_class = head.partition(" : ")
        lines.append(
            f"- `{name}`"
            + f" ({documented_class})" * bool(documented_class)
            + f": {join_lines(words)}" * bool(words.strip())
        )
    return "\n".join(lines)


def iter_members(documented_class):
    """The methods and properties with docstrings in a class, or in its base class among the statistics."""
    bases = [base for base in documented_class.__mro__ if base.__module__.startswith("eorlab.statistics")]
    for name in dict.fromkeys(name for base in (documented_class, *bases) for name in vars(base)):
        member = getattr(documented_class, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        is_property = inspect.isdatadescriptor(member) or inspect.ismethoddescriptor(member)
        is_explained = (is_method or is_property) and not inspect.ismemberdescriptor(member) and member.__doc__
        if is_explained and not name.startswith("_"):
            words = join_lines(split_sections(member)[0])
            yield f"- `{format_signature(name, member) if is_method else name}`: {words}"


def split_sections(documented):
    """The opening words, and then each heading followed by its text."""
    return [part.strip("\n") for part in re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(documented), flags=re.M)]


def format_entry(name, documented):
    opening, *rest = split_sections(documented)
    signature = textwrap.fill(format_signature(name, documented), 110, subsequent_indent="    ", break_on_hyphens=False)
    parts = [f"### {name.rpartition('.')[2]}", f"```text\n{signature}\n```", opening]
    for heading, text in zip(rest[::2], rest[1::2], strict=True):
        if heading == "Examples":
            if inspect.isclass(documented) and (listed := "\n".join(iter_members(documented))):
                parts += ["**Methods and properties**", listed]
            parts.append(f"```pycon\n{re.sub(r' *# doctest: .*', '', text)}\n```")
        else:
            parts += [f"**{heading}**", as_list(text) if heading in LISTS else text]
    return re.sub(r"(?<!`)``(?!`)", "`", "\n\n".join(parts))


def build_reference():
    chapters = {title: {} for title in CHAPTERS.values()}
    for name, documented in get_public_names().items():
        chapters[get_chapter(documented)][name] = documented
    contents, body = ["| subject | names |", "| --- | --- |"], []
    for title, entries in chapters.items():
        if entries:
            links = ", ".join(f"[`{member.__name__}`](#{member.__name__.lower()})" for member in entries.values())
            contents.append(f"| {title} | {links} |")
            body += [f"## {title}", *(format_entry(name, documented) for name, documented in entries.items())]
    return "\n\n".join([OPENING, "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_reference(), "utf-8")
