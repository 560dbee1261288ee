"""Makes a dark version of every plot from its pixels, so that no chapter draws twice.

A CSS filter that inverts lightness would turn the dark blue of expert 0 into the light blue of
expert 4. Instead, each pixel is taken as a mixture of white paper, black ink and one colour. The
paper becomes transparent, the ink becomes light, and the colour stays what it is.
"""

from pathlib import Path

import numpy as np
from docutils import nodes
from PIL import Image, ImageColor
from sphinx.application import Sphinx

INK = np.array([0xCE, 0xD6, 0xDD]) / 255  # the text of the theme's dark mode
ROUNDING = 2.5 / 255  # how far 8-bit blending can move a pixel from the exact mixture


def _palette() -> np.ndarray:
    from moe_ref.plots import expert_color

    colors = np.array([ImageColor.getrgb(expert_color(expert)) for expert in range(8)]) / 255
    return colors[np.ptp(colors, axis=1) > 0]  # a grey is paper and ink already


def _unmix(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of paper and of ink in each of ``[N, 3]`` pixels."""
    # Unless an expert's colour explains the pixel, its colour is the pure hue.
    paper, ink = pixels.min(axis=1), 1 - pixels.max(axis=1)
    for color in _palette():
        basis = np.stack([color, np.ones(3)])
        shares = pixels @ np.linalg.pinv(basis)
        its_paper, its_ink = shares[:, 1], 1 - shares.sum(axis=1)
        fits = np.abs(shares @ basis - pixels).max(axis=1) < ROUNDING
        fits &= np.minimum(shares.min(axis=1), its_ink) > -ROUNDING
        better = fits & (its_ink < ink)  # the two blues share a hue, so both may fit
        paper, ink = np.where(better, its_paper, paper), np.where(better, its_ink, ink)
    return paper.clip(0, 1), ink.clip(0, 1)


def darken(plot: Image.Image) -> Image.Image:
    # A plot has a few thousand colours, so work on those and not on every pixel.
    packed = np.asarray(plot.convert("RGBA")).view(np.uint32)[..., 0]
    colors, places = np.unique(packed, return_inverse=True)
    pixels, alpha = np.hsplit(colors.view(np.uint8).reshape(-1, 4) / 255, [3])
    paper, ink = (share[:, None] for share in _unmix(pixels))
    paint = (pixels - paper + ink * INK) / np.maximum(1 - paper, 1 / 255)
    table = (np.hstack([paint, alpha * (1 - paper)]).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(table[places.reshape(packed.shape)])


def _add_dark_versions(app: Sphinx, doctree: nodes.document, page: str) -> None:
    """Write NAME.dark.png beside each NAME.png that a cell drew. `dark-plots.js` swaps them."""
    for image in doctree.findall(nodes.image):
        source = Path(app.srcdir, image["uri"]).resolve()
        if source.suffix == ".png" and source.parent == Path(app.env.mystnb_config.output_folder):
            image["classes"] += ["plot", "dark-light"]  # the second stops the theme's own dimming
            target = Path(app.outdir, "_images", f"{source.stem}.dark.png")
            if not target.exists():  # the name is a hash of the plot
                target.parent.mkdir(parents=True, exist_ok=True)
                darken(Image.open(source)).save(target)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-resolved", _add_dark_versions)
    app.add_js_file("dark-plots.js", loading_method="defer")
    return {"parallel_read_safe": True}
