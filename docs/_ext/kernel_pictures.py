"""Illustrations for the chapters on kernels.

`{kernel-picture} NAME` shows a drawing, and the directive's content is its caption. In a listing,
every line that ends in `# new` is highlighted.
"""

import base64

import drawing
from docutils import nodes
from drawing import ACCENT, Drawing
from figures import WORDS
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from tiles import six_tokens


def _kernel(d: Drawing, x: float, y: float, width: float, name: str, work: str) -> None:
    d.box(x, y, width, 29 + 15 * len(work.splitlines()))
    d.text(x + width / 2, y + 14, name, "code")
    d.text(x + width / 2, y + 22 + 7.5 * len(work.splitlines()), work, "note")


def traffic() -> Drawing:
    d = Drawing(
        286,
        "On the left, three kernels pass two fp32 tensors through memory. On the right, one kernel "
        "reads x and writes y.",
    )
    d.text(85, 10, "three kernels: 20 bytes", "bold")
    d.text(255, 10, "one kernel: 4 bytes", "bold")

    def move(x: float, start: float, end: float, label: str) -> None:
        d.arrow((x, start), (x, end))
        d.text(x + 9, (start + end) / 2, label, "note", "start")

    for i, label in enumerate(["x, bf16", "cast", "fp32", "multiply", "fp32", "round", "y, bf16"]):
        d.box(35, 26 + 39 * i, 100, 22, label, None if i % 2 else ACCENT)
    for i, size in enumerate([2, 4, 4, 4, 4, 2]):
        move(85, 48 + 39 * i, 65 + 39 * i, f"{'write' if i % 2 else 'read'} {size}")
    d.box(205, 26, 100, 22, "x, bf16", ACCENT)
    d.box(205, 65, 100, 178, "cast,\nmultiply\nand round,\nin registers")
    d.box(205, 260, 100, 22, "y, bf16", ACCENT)
    move(255, 48, 65, "read 2")
    move(255, 243, 260, "write 2")
    return d


def lanes() -> Drawing:
    d = Drawing(
        232,
        "Three rows of six elements lie end to end in memory. Three programs each cover their row "
        "with two blocks of four lanes. The last two lanes point into the next row and are masked.",
    )
    d.text(8, 10, "x in memory, by offset", "bold", "start")
    for offset in range(18):
        d.box(8 + 18 * offset, 22, 18, 24, offset, ACCENT if offset // 6 == 1 else None, "note")
    for row in range(3):
        d.line((10 + 108 * row, 50), (114 + 108 * row, 50))
        d.text(62 + 108 * row, 60, f"row {row}", "note")
        d.text(8, 141 + 28 * row, f"program {row}", anchor="start")
    d.text(8, 88, "the offset in each lane", "bold", "start")
    for column in range(8):
        x, masked = 80 + 30 * column + 12 * (column // 4), column >= 6
        for row in range(3):
            color = ACCENT if row == 1 and not masked else None
            d.box(x, 128 + 28 * row, 30, 26, 6 * row + column, color, absent=masked)
    for block in range(2):
        d.text(140 + 132 * block, 114, f"first = {4 * block}", "code")
    d.text(302, 222, "masked", "note")
    return d


def tile() -> Drawing:
    d = Drawing(
        300,
        "One tile of the output lies where a band of rows of x meets a band of columns of the "
        "transposed weight. Each band is cut into three numbered blocks.",
    )
    left, right, top, bottom = 56, 166, 40, 166
    for i in range(3):
        for k, digit in enumerate("₁₂₃"):
            x, w, color = (f"x{digit}", f"w{digit}", ACCENT) if i == 1 else ("", "", None)
            d.box(left + 32 * k, bottom + 36 * i, 32, 36, x, color)
            d.box(right + 54 * i, top + 36 * k, 54, 36, w, color)
            label, color = ("acc", ACCENT) if i == k == 1 else ("", None)
            d.box(right + 54 * k, bottom + 36 * i, 54, 36, label, color, "code")
    d.text(right + 81, 10, "w.T [D, N]", "code")
    d.text(left + 48, 288, "x [R, D]", "code")
    d.text(right + 81, 288, "out [R, N]", "code")
    d.text(right + 81, 30, "BLOCK_N", "code")
    d.text(left - 4, bottom + 54, "BLOCK_M", "code", "end")
    d.text(left + 48, 145, "k, by BLOCK_D", "code")
    d.arrow((left, 156), (left + 96, 156))
    d.arrow((335, top), (335, top + 108))
    d.text(130, 70, "acc = x₁ @ w₁\n+ x₂ @ w₂\n+ x₃ @ w₃", "code", "end")
    return d


def tile_table() -> Drawing:
    d = Drawing(
        304,
        "Twelve sorted rows, coloured by expert, are covered by five ranges of up to four rows. "
        "Expert 0 has two ranges. Each range has a line in a table: expert, first row and count.",
    )
    batch = six_tokens()
    d.text(46, 12, "sorted rows", "bold")
    for x, title in [(134, "expert"), (178, "first"), (220, "count"), (292, "its lanes")]:
        d.text(x, 12, title, "bold")
    for number, (expert, first, count) in enumerate(batch["tiles"][4]):
        color, y = batch["colors"][expert], 34 + 57 * number
        for row in range(first, first + count):
            d.text(14, 37 + 23 * row, row, "note", "end")
            d.box(20, 26 + 23 * row, 52, 23, WORDS[batch["tokens"][row]], color)
        top, end = 29 + 23 * first, 23 + 23 * (first + count)
        d.line((74, top), (78, top), (78, end), (74, end))
        d.line((78, (top + end) / 2), (112, y + 13))
        for column, value in enumerate((expert, first, count)):
            d.box(113 + 43 * column, y, 43, 26, value, color)
        for lane in range(4):
            real = lane < count
            d.box(
                250 + 22 * lane, y, 22, 26, first + lane, color if real else None, "note", not real
            )
    return d


def gather() -> Drawing:
    d = Drawing(
        172,
        "The tile of expert 1 holds rows 5, 6 and 7. It looks up tokens 0, 1 and 4, and reads "
        "those three rows of the unsorted x.",
    )
    batch = six_tokens()
    expert, first, count = batch["tiles"][4][2]
    color, tokens = batch["colors"][expert], batch["tokens"][first : first + count]
    d.text(50, 10, "x", "code")
    for token, word in enumerate(WORDS):
        d.text(12, 36 + 24 * token, token, "note", "end")
        d.box(18, 24 + 24 * token, 64, 24, word, color if token in tokens else None)
    for x, title in [(185, "the block"), (253, "tokens"), (311, "rows")]:
        d.text(x, 34, title, "plain" if " " in title else "code")
    for lane, token in enumerate(tokens):
        y = 48 + 24 * lane
        d.arrow((84, 36 + 24 * token), (151, y + 12), color=color)
        d.box(153, y, 64, 24, WORDS[token], color)
        d.box(236, y, 34, 24, token)
        d.box(294, y, 34, 24, first + lane)
        d.arrow((292, y + 12), (272, y + 12))
        d.arrow((234, y + 12), (219, y + 12))
    d.box(153, 120, 64, 24, "zeros", font="note", absent=True)
    d.box(294, 120, 34, 24, first + count, font="note", absent=True)
    return d


def pairing() -> Drawing:
    d = Drawing(
        282,
        "The weight's columns are three blocks of gate and three of up. One program reads the "
        "second gate block and the second up block, and stores the second block of activations.",
    )
    d.text(170, 10, "w[expert].T [D, 2F]", "code")
    for half, name in enumerate(["gate", "up"]):
        left = 14 + 162 * half
        for block in range(3):
            d.box(left + 50 * block, 24, 50, 44, f"{name} {block}", ACCENT if block == 1 else None)
        d.arrow((left + 75, 70), (left + 75, 108))
        d.box(left + 50, 110, 50, 32, name, ACCENT, "code")
        d.arrow((left + 75, 144), (130 + 80 * half, 168))
    d.text(170, 82, "F columns apart", "note")
    d.box(30, 96, 280, 106, absent=True)
    d.text(170, 126, "in registers", "note")
    d.text(170, 182, "silu(gate) * up", "code")
    d.arrow((170, 192), (170, 222))
    for block in range(3):
        d.box(95 + 50 * block, 224, 50, 32, f"a {block}", ACCENT if block == 1 else None)
    d.text(170, 270, "a [R, F]", "code")
    return d


def forward() -> Drawing:
    d = Drawing(
        334,
        "x passes through up_kernel, matmul_kernel and combine_kernel to y. Between them a and o "
        "go through memory, and up_kernel also writes h for backward.",
    )
    kernels = [
        ("up_kernel", "gather, first projection, activation"),
        ("matmul_kernel", "second projection"),
        ("combine_kernel", "weighted sum for each token"),
    ]
    for i, tensor in enumerate(["x [T, D]", "a [R, F]", "o [R, D]", "y [T, D]"]):
        d.box(75, 2 + 102 * i, 90, 24, tensor, ACCENT, "code")
    for i, (name, work) in enumerate(kernels):
        d.arrow((120, 26 + 102 * i), (120, 43 + 102 * i))
        _kernel(d, 10, 43 + 102 * i, 220, name, work)
        d.arrow((120, 87 + 102 * i), (120, 104 + 102 * i))
    d.arrow((230, 65), (252, 65))
    d.box(252, 53, 84, 24, "h [R, 2F]", ACCENT, "code")
    d.text(294, 88, "for backward", "note")
    return d


def window() -> Drawing:
    d = Drawing(
        216,
        "A tile has rows 5 to 7, and a block has four rows. In the whole tensor, the block also "
        "covers row 8 of the next expert. In the window of rows 4 to 7, the block's last row lies "
        "beyond the edge and is loaded as zeros.",
    )
    batch = six_tokens()
    tiles = batch["tiles"][4]
    colors = [batch["colors"][expert] for expert, _, count in tiles for _ in range(count)]
    _, first, count = tiles[2]
    end = first + count

    def top(row: int) -> int:
        return 30 + 26 * (row - 3)

    def bracket(x: int, tip: int, start: int, label: str) -> None:
        high, low = top(start) + 2, top(start + 4) - 2
        d.line((x, high), (x + tip, high), (x + tip, low), (x, low))
        d.text(x + 2 * tip, (high + low) / 2, label, "note", "start" if tip > 0 else "end")

    for left, title, rows in [
        (32, "the whole tensor", range(3, 10)),
        (218, "one window", range(end - 4, end)),
    ]:
        d.text(left + 35, 12, title, "bold")
        for row in rows:
            d.box(left, top(row), 70, 26, f"row {row}", colors[row])
        bracket(left + 73, 5, first, "block")
    bracket(215, -5, end - 4, "window")
    d.box(218, top(end), 70, 26, "zeros", font="note", absent=True)
    return d


def backward() -> Drawing:
    d = Drawing(
        372,
        "Of the forward pass's four sorted tensors only h is saved. down_backward_kernel turns dy "
        "and h into dh, w times a, and dw. Three more matmuls give dx, dW1 and dW2.",
    )
    d.text(4, 10, "the forward pass's sorted tensors", "bold", "start")
    fates = ["gathered\nagain", "saved", "recomputed", "not needed"]
    for i, tensor in enumerate(["x[tokens]", "h", "a", "o"]):
        d.box(4 + 84 * i, 22, 80, 24, tensor, ACCENT if i == 1 else None, "code", absent=i != 1)
        d.text(44 + 84 * i + 20 * (i == 1), 56 + 7 * (i == 0), fates[i], "note")
    d.arrow((128, 46), (128, 128))
    d.box(200, 84, 80, 24, "dy", ACCENT, "code")
    d.arrow((240, 108), (240, 128))
    _kernel(d, 4, 128, 332, "down_backward_kernel", "da = W₂ᵀ dy, then through the activation")
    for x, tensor in [(102, "dh"), (251, "w a"), (314, "dw")]:
        d.arrow((x, 172), (x, 194))
        d.box(x - 22, 194, 44, 24, tensor, ACCENT, "code")
    last = [
        (102, "matmul", "with W₁, then\ncombine", "dx"),
        (102, "weight_grad", "with x,\ngathered", "dW₁"),
        (251, "weight_grad", "with dy,\ngathered", "dW₂"),
    ]
    for i, (source, name, work, result) in enumerate(last):
        x = 51 + 100 * i
        d.arrow((source + (x - source) / 5, 218), (x, 256))
        _kernel(d, x - 47, 258, 94, name, work)
        d.arrow((x, 317), (x, 344))
        d.box(x - 22, 344, 44, 24, result, ACCENT, "code")
    return d


PICTURES = {
    draw.__name__: draw
    for draw in (traffic, lanes, tile, tile_table, gather, pairing, forward, window, backward)
}


def as_markdown(name: str) -> str:
    """For a downloaded notebook, which has no theme to follow."""
    picture = PICTURES[name]()
    svg = picture.svg("width: 440px; color: black; background: white; font-family: sans-serif")
    encoded = base64.b64encode(svg.encode()).decode()
    return f"![{picture.description}](data:image/svg+xml;base64,{encoded})"


class KernelPicture(SphinxDirective):
    required_arguments = 1
    has_content = True

    def run(self) -> list[nodes.Node]:
        self.assert_has_content()
        for source in (__file__, drawing.__file__):
            self.env.note_dependency(source)
        svg = PICTURES[self.arguments[0]]().svg("width: 100%; max-width: 440px")
        caption, messages = self.parse_inline("\n".join(self.content), lineno=self.lineno)
        picture = nodes.raw("", svg, format="html")
        return [nodes.figure("", picture, nodes.caption("", "", *caption)), *messages]


def highlight_new_lines(app: Sphinx, doctree: nodes.document) -> None:
    """On a phone the comment itself is off the screen, but the highlight is not."""
    for listing in doctree.findall(nodes.literal_block):
        lines = enumerate(listing.astext().splitlines(), start=1)
        if new := [number for number, line in lines if line.endswith("  # new")]:
            listing.setdefault("highlight_args", {})["hl_lines"] = new


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-read", highlight_new_lines)
    app.add_directive("kernel-picture", KernelPicture)
    return {"parallel_read_safe": True}
