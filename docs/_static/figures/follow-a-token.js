// The six tokens, from their logits to their rows and back.
"use strict";

explorer("follow-a-token", (data) => {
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
    const name = color ? `expert ${expert}` : start < end ? "unused" : "";
    return make("div", { class: "group", style: tint(color ?? "gray") },
      box("name", name), box("slots", range(start, end).map(cell)));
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
});
