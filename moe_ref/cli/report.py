"""The HTML report of ``moe-ref inspect``: one self-contained file, with the user's text escaped."""

import json
import math
from html import escape
from typing import Any

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 75rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { border-spacing: 1px; font-size: 12px; white-space: nowrap }
th { font-weight: normal; text-align: right; padding: 0 .4em }
thead th { vertical-align: bottom }
thead th:nth-child(n + 4) { padding: 0; text-align: center }
td { min-width: 18px; height: 16px; padding: 0; color: #000; text-align: center; cursor: pointer }
li button { font: inherit; padding: 0 .4em; margin: 1px 0; cursor: pointer }
select { max-width: 100% }
@media (max-width: 40rem) {
  h1 { font-size: 1.4rem }
  td, thead th:nth-child(n + 4) { min-width: 7px; max-width: 7px }
  tr > :nth-child(3) { display: none }
}
#picker { position: sticky; top: 0; background: Canvas; padding: .3em 0 }
#picker label { display: inline-block; max-width: 100% }
#only { width: 5em }
#text { white-space: pre-wrap; font: 14px/1.7 ui-monospace, monospace; unicode-bidi: plaintext }
#text span { color: #000; background: hsl(calc(var(--e) * 137.5) 75% 82%) }
#text span.other { color: GrayText; background: none }
#text span:empty:not(.other)::before { content: "\\b7" }
#text span[data-break]:not(.other)::before { content: "\\21b5" }
"""

# The script handles the user's text only through textContent, so it is never parsed as HTML.
_SCRIPT = """
const [data, layer, only, taken] = ["data", "layer", "only", "taken"].map(
  id => document.getElementById(id));
const {choices, loads} = JSON.parse(data.textContent);
function paint() {
  const picked = only.value === "" ? null : +only.value, words = new Map();
  let shown = 0;
  document.querySelectorAll("#text span").forEach((span, token) => {
    const experts = choices[layer.value][token], takes = experts.includes(picked);
    span.style.setProperty("--e", picked ?? experts[0]);
    span.title = "experts " + experts.join(", ");
    span.className = picked === null || takes ? "" : "other";
    if (takes) shown++, words.set(span.textContent, 1 + (words.get(span.textContent) ?? 0));
  });
  const load = loads[layer.value][picked];
  const often = [...words].sort((a, b) => b[1] - a[1]).slice(0, 5).map(
    ([word, count]) => `${JSON.stringify(word)} (${count})`).join(", ");
  taken.textContent = picked === null ? "" : load === undefined ? "There is no such expert."
    : `Expert ${picked} takes ${load} tokens${shown < load ? `, ${shown} of them below` : ""}.`
      + (often && ` Most often: ${often}.`);
}
function pick(row, expert) {
  layer.value = row;
  only.value = expert;
  paint();
  document.getElementById("text-title").scrollIntoView();
}
layer.onchange = only.oninput = paint;
document.body.onclick = ({target}) => {
  if (target.tagName === "TD") pick(target.parentNode.sectionRowIndex, target.cellIndex - 3);
  if (target.tagName === "BUTTON") pick(target.dataset.layer, target.value);
};
paint();
"""
_MAX_LISTED = 8  # how many of a layer's hot or idle experts are listed


def findings(result: dict[str, Any]) -> list[str]:
    """Summarise the counts in plain sentences."""
    layers, tokens = result["layers"], result["tokens"]
    worst = max(layers, key=lambda layer: layer["max_over_mean"])
    most = max(worst["load"])
    experts, hot, idle, starved = (
        sum(len(layer[key]) for layer in layers) for key in ("load", "hot", "idle", "starved")
    )
    sentences = [
        f"The busiest expert is number {worst['load'].index(most)} in {worst['name']}. It "
        f"receives {most / tokens:.0%} of the tokens, which is {worst['max_over_mean']:.1f} times "
        "the layer's mean.",
        f"{hot} of {experts} experts are hot: they receive at least {result['hot_from']} times "
        "their layer's mean number of tokens.",
        f"{starved} of {experts} experts are starved: the number of tokens that each receives is "
        f"below {result['starved_below']}. Idle experts, which receive no tokens: {idle}.",
    ]
    if tokens < result["tokens_to_judge"]:
        warning = (
            f"This text is too short to judge the balance: with {tokens} tokens, chance alone can "
            f"make experts look hot or idle. Use at least {result['tokens_to_judge']} tokens."
        )
        return [warning, *sentences]
    return sentences


def render(result: dict[str, Any], words: list[str], choices: list[list[list[int]]]) -> str:
    """Return the page. ``choices`` is ``[layers, words, K]``, with the heaviest expert first."""
    layers, model = result["layers"], escape(result["model"])
    options = "".join(
        f'<option value="{n}">{escape(layer["name"])}</option>' for n, layer in enumerate(layers)
    )
    spans = "".join(
        f'<span style="--e:{experts[0]}"{" data-break" * word.startswith(chr(10))}>'
        f"{escape(word)}</span>"
        for word, experts in zip(words, choices[0], strict=True)
    )
    numbers = "".join(f"<th>{e if e % 4 == 0 else ''}</th>" for e in range(len(layers[0]["load"])))
    data = {
        "choices": choices,
        "loads": [layer["load"] for layer in layers],
    }  # numbers need no escaping
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>Routing of {model}</title>
<style>{_STYLE}</style>
<h1>Routing of {model}</h1>
<p>{"The first " if result["truncated"] else ""}{result["tokens"]} tokens of
{escape(result["text"])}.</p>
<ul>{"".join(f"<li>{escape(sentence)}</li>" for sentence in findings(result))}</ul>
<h2>Load</h2>
<p>Each row is a layer, and each cell is an expert. A white cell received the layer's mean number of
tokens. The deepest red is 4 times the mean or more, and the deepest blue is a quarter of it or
less. A dot marks a starved expert. The two columns of numbers give the load of the busiest expert
and of the busiest rank, as multiples of the mean. Click an expert to see its tokens.</p>
<div class="scroll"><table>
<thead><tr><th>layer</th><th>busiest<br>expert</th>
<th>busiest of<br>{result["ep"]} ranks</th>{numbers}</tr></thead>
<tbody>{"".join(map(_row, layers))}</tbody>
</table></div>
<h2>Hot and idle experts</h2>
<ul>{"".join(_hot_and_idle(n, layer) for n, layer in enumerate(layers))}</ul>
<h2 id="text-title">Text</h2>
<p>{"All" if len(words) == result["tokens"] else "The first"} {len(words)} tokens, each coloured by
the expert with its largest routing weight. If you pick an expert, all the tokens that it receives
are coloured instead.</p>
<div id="picker"><label>Layer <select id="layer" autocomplete="off">{options}</select></label>
<label>Expert <input id="only" type="number" min="0" autocomplete="off"></label>
<div id="taken" role="status"></div></div>
<div id="text">{spans}</div>
<script id="data" type="application/json">{json.dumps(data, separators=(",", ":"))}</script>
<script>{_SCRIPT}</script>
</html>
"""


def _hot_and_idle(number: int, layer: dict[str, Any]) -> str:
    def named(kind: str) -> str:
        experts = layer[kind]
        buttons = [f'<button data-layer="{number}" value="{e}">{e}</button>' for e in experts]
        more = f" and {len(experts) - _MAX_LISTED} more" if len(experts) > _MAX_LISTED else ""
        return f"{kind} {' '.join(buttons[:_MAX_LISTED])}{more}" if experts else f"none {kind}"

    return f"<li>{escape(layer['name'])}: {named('hot')}; {named('idle')}</li>\n"


def _row(layer: dict[str, Any]) -> str:
    mean, starved = sum(layer["load"]) / len(layer["load"]), set(layer["starved"])
    cells = "".join(
        f'<td style="background:{_colour(count / mean if mean else 0)}" '
        f'title="expert {expert}: {count} tokens">{"&bull;" if expert in starved else ""}</td>'
        for expert, count in enumerate(layer["load"])
    )
    ratios = "".join(
        f"<th>{layer[key]:.2f}x</th>" for key in ("max_over_mean", "rank_max_over_mean")
    )
    name = escape(layer["name"])
    number = ".".join(part for part in name.split(".") if part.isdecimal())  # to fit a phone
    return f'<tr><th title="{name}">{number or name}</th>{ratios}{cells}</tr>\n'


def _colour(ratio: float) -> str:
    strength = math.log2(min(4, max(0.25, ratio))) / 2
    return f"hsl({10 if strength > 0 else 210} 75% {100 - 45 * abs(strength):.0f}%)"
