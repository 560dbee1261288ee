// What the MoE layers of a published model cost each rank.
"use strict";

function withUnit(number, unit) {
  const power = Math.max(0, Math.min(5, Math.floor(Math.log10(number * 1.0005) / 3)));
  const prefix = ["", "k", "M", "G", "T", "P"][power];
  return `${Number((number / 1000 ** power).toPrecision(3))}\u00a0${prefix}${unit}`;
}

explorer("model-cost", (data) => {
  const controls = box(
    "controls",
    choice("model", "Model", Object.keys(data.models), "qwen3-30b-a3b"),
    choice("mode", "Step", ["inference", "training"], "inference"),
    slider("ranks", "EP size", 3, 3),
    slider("tokens", "Tokens on each rank", data.batches.length - 1, 1),
  );
  const [view, command] = [box("charts"), make("code")];
  // A model with few experts pushes the slider down. The next one gets the reader's choice back.
  const ranksInput = controls.querySelector("[name=ranks]");
  let wanted = ranksInput.value;
  ranksInput.addEventListener("input", () => (wanted = ranksInput.value));

  function draw(inputs) {
    const [name, mode] = [inputs.model.value, inputs.mode.value];
    const model = data.models[name];
    inputs.ranks.max = model.ranks.length - 1;
    inputs.ranks.value = wanted;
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
    command.textContent = `moe-ref plan ${name} --ep ${ranks} --tokens ${tokens}` +
      (mode === "training" ? " --training" : "");
    const now = at(ranks, tokens);
    return `Over the ${model.layers} MoE layers of ${name}, each rank holds ${bytes(now.memory)}, ` +
      `computes ${withUnit(now.flops, "FLOP")} and sends ${bytes(now.sent)}. In a layer, a token ` +
      `needs ${now.reach} of ${ranks} ranks, and the ${count(ranks * tokens)} tokens of all the ranks ` +
      `read ${now.touched} experts.`;
  }
  return { parts: [controls, view, box("aside", "The same from the command line: ", command)], draw };
});
