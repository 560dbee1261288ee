// Draws the interactive figures. Every number comes from docs/_ext/figures.py, and every
// control is a native one, so the keyboard and screen readers work as they do anywhere.
"use strict";

/** An element. Strings among the children become text, never markup. */
function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat());
  return element;
}

const box = (classes, ...children) => make("div", { class: classes }, ...children);
const range = (start, end) => Array.from({ length: end - start }, (_, i) => start + i);
const tint = (color) => `--tint: ${color}`;
const count = (number) => number.toLocaleString("en-US");

function withUnit(number, unit) {
  const power = Math.max(0, Math.min(5, Math.floor(Math.log10(number * 1.0005) / 3)));
  const prefix = ["", "k", "M", "G", "T", "P"][power];
  return `${Number((number / 1000 ** power).toPrecision(3))}\u00a0${prefix}${unit}`;
}

function radio(name, value, checked, ...children) {
  const input = make("input", { type: "radio", name, value, checked });
  return make("label", {}, input, make("span", {}, ...children));
}

function choice(name, title, values, initial, labels = values) {
  const buttons = values.map((value, i) => radio(name, value, value === initial, labels[i]));
  return make("fieldset", {}, make("legend", {}, title), box("choices", buttons));
}

function slider(name, title, max, value) {
  const input = make("input", { type: "range", name, min: 0, max, value });
  return make("label", { class: "slider" }, make("span", {}, `${title}: `, make("b")), input);
}

function showValue(input, text) {
  input.setAttribute("aria-valuetext", text);
  input.parentElement.querySelector("b").textContent = text;
}

// Each figure returns its parts, and a function that draws the controls' state and describes it.

function followAToken(data) {
  const experts = range(0, data.colors.length);
  const controls = box(
    "controls",
    choice("token", "Token", range(0, data.words.length), 1, data.words),
    choice("k", "K", data.k, 2),
    choice("capacity", "Capacity factor", data.capacity, "none"),
    choice("alignment", "Alignment", data.alignment, 1),
  );
  const view = box("stages");

  function routerTable(state, token) {
    const cell = (t, expert) => {
      const slot = state.slots[t].find((each) => each.expert === expert);
      const logit = data.logits[t][expert].toFixed(1).replace("-", "−");
      if (!slot) return make("td", {}, logit);
      const style = tint(data.colors[expert]);
      if (slot.row !== null) return make("td", { class: "filled", style }, logit);
      return make("td", { class: "dropped", style, "aria-label": `${logit}, dropped` }, logit);
    };
    const row = (word, t) =>
      make("tr", { class: t === token && "followed" }, make("th", { scope: "row" }, word),
        experts.map((expert) => cell(t, expert)));
    const head = make("tr", {}, ["expert", ...experts].map((text) => make("th", {}, text)));
    return make("table", {}, head, data.words.map(row));
  }

  function group(state, token, [start, end], expert) {
    const color = data.colors[expert];
    const cell = (row) => {
      const owner = state.tokenOfRow[row];
      const kind = !color ? "unused" : owner === null ? "padding" : "filled";
      return box(`slot ${kind} ${owner === token ? "followed" : ""}`,
        make("small", {}, row), data.words[owner] ?? "\u00a0");
    };
    return make("div", { class: "group", style: tint(color ?? "gray") },
      box("name", color ? `expert ${expert}` : "unused"), box("slots", range(start, end).map(cell)));
  }

  function draw(inputs) {
    const token = Number(inputs.token.value);
    const state = data.states[`${inputs.k.value}/${inputs.capacity.value}/${inputs.alignment.value}`];
    const limit = state.capacity === null
      ? "No expert has a limit."
      : `Each expert has room for ${state.capacity}; dropped slots: ${state.dropped}.`;
    view.replaceChildren(
      box("", box("title", "Route: the K largest logits"), routerTable(state, token), box("aside", limit)),
      box("", box("title", "Permute: a group of rows for each expert"),
        state.groups.map((span, expert) => group(state, token, span, expert)),
        box("aside", `R = ${state.tokenOfRow.length} rows: ${state.filled} filled, ` +
          `${state.padding} of padding, ${state.unused} unused.`)),
    );
    const slots = state.slots[token];
    const terms = slots.filter((slot) => slot.row !== null)
      .map((slot) => `${slot.weight.toFixed(2)} × row ${slot.row} (expert ${slot.expert})`);
    const lost = slots.filter((slot) => slot.row === null)
      .map((slot) => ` Expert ${slot.expert} was full.`);
    return `Unpermute: “${data.words[token]}” gets ${terms.join(" + ") || "zero"}.${lost.join("")}`;
  }
  return { parts: [controls, view], draw };
}

function modelCost(data) {
  const controls = box(
    "controls",
    choice("model", "Model", Object.keys(data.models), "Qwen3-30B-A3B"),
    choice("mode", "Step", ["inference", "training"], "inference"),
    slider("ranks", "EP size", 3, 3),
    slider("tokens", "Tokens on each rank", data.batches.length - 1, 1),
  );
  const view = box("charts");

  function draw(inputs) {
    const [name, mode] = [inputs.model.value, inputs.mode.value];
    const model = data.models[name];
    inputs.ranks.max = model.ranks.length - 1;
    const [ranks, tokens] = [model.ranks[inputs.ranks.value], data.batches[inputs.tokens.value]];
    showValue(inputs.ranks, count(ranks));
    showValue(inputs.tokens, count(tokens));

    const at = (ranks, tokens) => data.states[`${name}/${mode}/${ranks}/${tokens}`];
    const chart = (title, axis, keys, chosen, value, label, top = Math.max(...keys.map(value))) =>
      box("chart", box("title", title), box("aside", axis), keys.map((key) =>
        box(key === chosen ? "bar followed" : "bar", make("span", {}, count(key)),
          box("track", make("i", { style: `width: ${(100 * value(key)) / top}%` })),
          make("span", {}, label(value(key))))));
    const bytes = (number) => withUnit(number, "B");
    view.replaceChildren(
      chart("Memory on a rank", "by EP size", model.ranks, ranks, (p) => at(p, tokens).memory, bytes),
      chart("Sent by a rank in a step", "by EP size", model.ranks, ranks, (p) => at(p, tokens).sent, bytes),
      chart(`Experts touched, of ${model.experts}`, "by tokens on each rank", data.batches, tokens,
        (t) => at(ranks, t).touched, (number) => number.toFixed(1), model.experts),
    );
    const now = at(ranks, tokens);
    return `Over the ${model.layers} MoE layers of ${name}, each rank holds ${bytes(now.memory)}, ` +
      `computes ${withUnit(now.flops, "FLOP")} and sends ${bytes(now.sent)}. In a layer, a token ` +
      `needs ${now.reach} of ${ranks} ranks, and the ranks together read ${now.touched} experts.`;
  }
  return { parts: [controls, view], draw };
}

function textRouting(data) {
  const experts = range(0, data.colors.length);
  const options = experts.map((expert) => make("option", { value: expert }, `tokens of expert ${expert}`));
  const controls = box(
    "controls",
    slider("layer", "Layer", data.experts.length - 1, 12),
    make("label", { class: "slider" }, make("span", {}, "Colour"), make("select", { name: "expert" },
      make("option", { value: "" }, "by heaviest expert"), options)),
  );
  const shown = data.words.map((word) => word.replaceAll("\n", "↵").trim() || "·");
  const tokens = shown.map((word, t) => radio("token", t, t === 1, word, make("small")));
  const endsPassage = (t) => data.words[t] === "\n" && data.words[t - 1] === "\n";
  const text = make("fieldset", {}, make("legend", {}, "Token"),
    box("text", tokens.flatMap((token, t) => (endsPassage(t) ? [token, box("break")] : [token]))));
  const view = box("");

  function draw(inputs) {
    const [layer, token] = [Number(inputs.layer.value), Number(inputs.token.value)];
    const only = inputs.expert.value === "" ? null : Number(inputs.expert.value);
    const [chosen, load] = [data.experts[layer], data.loads[layer]];
    showValue(inputs.layer, layer);
    tokens.forEach((label, t) => {
      const expert = only ?? chosen[t][0];
      const marked = chosen[t].includes(expert);
      label.style = tint(marked ? data.colors[expert] : "transparent");
      label.querySelector("small").textContent = marked ? expert : "\u00a0";
    });
    const column = (expert) =>
      make("div", { class: chosen[token].includes(expert) && "followed", style: tint(data.colors[expert]),
        title: `expert ${expert}: ${load[expert]} tokens` },
        make("i", { style: `height: ${(100 * load[expert]) / shown.length}%` }), make("small", {}, expert));
    view.replaceChildren(
      box("title", `Tokens of each expert, out of ${shown.length}`),
      box("columns", experts.map(column)),
      box("aside", "The chosen token’s experts are in colour."),
    );
    const share = only === null ? "" : ` Expert ${only} takes ${load[only]} of the tokens.`;
    return `In layer ${layer}, “${shown[token]}” goes to experts ${chosen[token].join(", ")}, ` +
      `heaviest first.${share}`;
  }
  return { parts: [controls, text, view], draw };
}

const FIGURES = { "follow-a-token": followAToken, "model-cost": modelCost, "text-routing": textRouting };

FIGURES["grouped-tiles"] = (data) => groupedTiles(data); // in tiles.js, which only its page loads

for (const root of document.querySelectorAll(".explorer")) {
  const data = JSON.parse(root.querySelector("script").textContent);
  const { parts, draw } = FIGURES[root.dataset.figure](data);
  const status = make("p", { role: "status" });
  // Autocomplete would restore old choices on Back, with no event to redraw them by.
  const form = make("form", { autocomplete: "off" }, parts, status);
  const update = () => (status.textContent = draw(form.elements));
  form.addEventListener("input", update);
  form.addEventListener("submit", (event) => event.preventDefault());
  // The theme turns the page on the arrow keys.
  form.addEventListener("keydown", (event) => event.key.startsWith("Arrow") && event.stopPropagation());
  root.append(form);
  update();
}
