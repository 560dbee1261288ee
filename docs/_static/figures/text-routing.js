// A real model's experts for each token of a text.
"use strict";

explorer("text-routing", (data) => {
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
      box("title", `How many of the ${shown.length} tokens chose each expert`),
      box("columns", experts.map(column)),
      box("aside", "The chosen token’s experts are in colour."),
    );
    const share = only === null ? "" : ` Expert ${only} takes ${load[only]} of the tokens.`;
    return `In layer ${layer}, “${shown[token]}” goes to experts ${chosen[token].join(", ")}, ` +
      `heaviest first.${share}`;
  }
  return { parts: [controls, text, view], draw };
});
