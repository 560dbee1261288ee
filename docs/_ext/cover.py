"""`{cover}`, the picture on the landing page: six tokens on their way through the layer.

The package routes and sorts them. Words are HTML, and only the lines stretch with the page.
"""

from docutils import nodes
from figures import LOGITS, WORDS
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

TOP_K = 2
TITLES = ("tokens", "route", "experts", "weigh and add", "outputs")
GAP = 0.4  # between two experts, in rows


def _tag(name: str, *children: str, **attributes: object) -> str:
    pairs = "".join(f' {key.rstrip("_")}="{value}"' for key, value in attributes.items())
    return f"<{name}{pairs}>{''.join(children)}</{name}>"


def drawing() -> str:
    import torch  # here, so that an unchanged build does not load it

    from moe_ref.permutation import plan
    from moe_ref.plots import expert_color
    from moe_ref.routing import route

    routing = route(torch.tensor(LOGITS), TOP_K)
    num_tokens, num_experts = routing.logits.shape
    layout = plan(routing.expert_ids, num_experts)
    ids, weights = routing.expert_ids.tolist(), routing.weights.tolist()
    rows, counts = layout.row_of_slot.tolist(), layout.counts.tolist()
    height = sum(counts) + GAP * (num_experts - 1)

    def tint(expert: int) -> str:
        return f"--tint: {expert_color(expert)}"

    def line(token: int, expert: int, start: float, end: float, weight: float) -> str:
        curve = f"M0 {start:.2f}C.5 {start:.2f} .5 {end:.2f} 1 {end:.2f}"
        return _tag("path", d=curve, class_=f"t{token}", style=f"{tint(expert)}; --w: {weight:.2f}")

    tokens, outputs, going, returning, word_of_row = [], [], [], [], {}
    for token, word in enumerate(WORDS):
        at_token, shares = (token + 0.5) * height / num_tokens, []
        for expert, weight, row in zip(ids[token], weights[token], rows[token], strict=True):
            at_row = row + 0.5 + GAP * expert
            going.append(line(token, expert, at_token, at_row, 0.3))
            returning.append(line(token, expert, at_row, at_token, weight))
            word_of_row[row] = _tag("span", word, class_=f"t{token}")
            shares.append(
                _tag("i", f"{weight:.2f}"[1:], style=f"{tint(expert)}; --w: {weight:.2f}")
            )
        tokens.append(_tag("span", word, class_=f"t{token}"))
        outputs.append(_tag("span", word, _tag("span", *shares), class_=f"t{token}"))

    experts = []
    for expert, count in enumerate(counts):
        words = [word_of_row[sum(counts[:expert]) + i] for i in range(count)]
        experts.append(_tag("div", _tag("b", f"E{expert}"), *words, style=tint(expert)))

    stretched = {"viewBox": f"0 0 1 {height:.1f}", "preserveAspectRatio": "none"}
    loads = ", ".join(map(str, counts))
    return _tag(
        "div",
        *(_tag("small", title) for title in TITLES),
        _tag("div", *tokens, class_="tokens"),
        _tag("svg", *going, **stretched),
        _tag("div", *experts, class_="experts"),
        _tag("svg", *returning, **stretched),
        _tag("div", *outputs, class_="tokens outputs"),
        class_="cover",
        style=f"--rows: {height:.1f}",
        role="img",
        **{"aria-label": f"Six tokens each go to two experts, which receive {loads} of them."},
    )


class Cover(SphinxDirective):
    """The directive's content is the caption."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        self.env.note_dependency(__file__)
        caption, messages = self.parse_inline("\n".join(self.content), lineno=self.lineno)
        picture = nodes.raw("", drawing(), format="html")
        return [nodes.figure("", picture, nodes.caption("", "", *caption)), *messages]


def _add_style(app: Sphinx, name: str, _: str, context: dict[str, str], doctree: object) -> None:
    if 'class="cover"' in context.get("body", ""):
        app.add_css_file("cover.css")


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("cover", Cover)
    app.connect("html-page-context", _add_style)
    return {"parallel_read_safe": True}
