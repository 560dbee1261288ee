"""``{example} NAME`` shows ``examples/*/NAME.py`` with its command and output, a tab a framework.

The outputs are kept in ``docs/outputs``, which spares the build a new interpreter for each.
``tests/test_examples.py`` runs the scripts, and fails if they print anything else.
"""

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from standalone import ROOT

FRAMEWORKS = {"pytorch": "PyTorch", "jax": "JAX"}
OUTPUTS = ROOT / "docs" / "outputs"

_LISTING = """\
```{{literalinclude}} /../{script}
:caption: {script}
:start-after: "# docs: start"
:end-before: "# docs: end"
```

To run this script, download {{download}}`{name}.py </../{script}>`. It prints:

```console
$ python {name}.py
{output}
```
"""


def _listing(folder: str, name: str) -> str:
    output = (OUTPUTS / folder / f"{name}.txt").read_text(encoding="utf-8").rstrip()
    return _LISTING.format(script=f"examples/{folder}/{name}.py", name=name, output=output)


def as_myst(name: str) -> str:
    folders = [each for each in FRAMEWORKS if (OUTPUTS / each / f"{name}.txt").exists()]
    if not folders:
        raise FileNotFoundError(f"{OUTPUTS} has no output of an example named {name!r}")
    if len(folders) == 1:
        return _listing(folders[0], name)
    tabs = [
        f":::{{tab-item}} {FRAMEWORKS[folder]}\n:sync: {folder}\n\n{_listing(folder, name)}:::\n"
        for folder in folders
    ]
    return "\n".join(["::::{tab-set}\n:sync-group: framework\n", *tabs, "::::"])


class Example(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        (name,) = self.arguments
        for output in OUTPUTS.glob(f"*/{name}.txt"):
            self.env.note_dependency(output)
        return self.parse_text_to_nodes(as_myst(name))


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("example", Example)
    return {"parallel_read_safe": True}
