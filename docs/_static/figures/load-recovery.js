// The load over a run that collapses, and then gets a cure.
"use strict";

explorer("load-recovery", (data) => {
  const experts = range(0, data.colors.length);
  const steps = data.runs.none.loads.length;
  const rates = choice("rate", "Aux loss coefficient, or bias update rate", data.rates, "0.1");
  const controls = box(
    "controls",
    choice("cure", "Cure", ["none", ...data.cures], "aux loss"),
    rates,
    slider("step", "Step", steps - 1, steps - 1),
  );
  const view = box("recovery");
  const across = (step) => `${(100 * step) / steps}%`;

  /** Each expert is painted from the floor to its own top, over those above it. */
  function bands(loads) {
    const band = (expert) => {
      const edge = loads.flatMap((load, step) => {
        const below = load.slice(0, expert + 1).reduce((a, b) => a + b);
        const y = `${100 - (100 * below) / data.slots}%`;
        return [`${across(step)} ${y}`, `${across(step + 1)} ${y}`];
      });
      return make("i", { style: `${tint(data.colors[expert])}; clip-path: polygon(${edge}, 100% 100%, 0 100%)` });
    };
    return experts.map(band).reverse();
  }

  function draw(inputs) {
    const [cure, rate, step] = [inputs.cure.value, inputs.rate.value, Number(inputs.step.value)];
    rates.disabled = cure === "none";
    showValue(inputs.step, step);
    const run = data.runs[cure === "none" ? cure : `${cure}/${rate}`];
    const setting = cure === "none" ? "no balancing" : `${cure} ${rate}`;
    const load = run.loads[step];
    const column = (expert) =>
      make("div", { class: "followed", style: tint(data.colors[expert]) },
        make("i", { style: `height: ${(100 * load[expert]) / data.tokens}%` }, make("b", {}, load[expert])),
        make("small", {}, expert));
    const split = `--split: ${across(data.cureFrom)}`;
    view.replaceChildren(
      box("", box("title", "Share of the load, step by step"),
        make("div", { class: "phases aside", style: split }, box("", "no balancing"), box("", setting)),
        make("div", { class: "bands", style: `${split}; --now: ${across(step + 0.5)}`, role: "img",
          "aria-label": `A band for each expert, with ${setting} from step ${data.cureFrom}` }, bands(run.loads)),
        make("div", { class: "phases aside", style: split }, box("", "step 0"), box("", data.cureFrom))),
      box("", box("title", `The load at step ${step}`),
        make("div", { class: "columns", style: `--even: ${100 * data.slots / experts.length / data.tokens}%` },
          experts.map(column)),
        box("aside", `Each bar counts the tokens that chose an expert. Each of the ${data.tokens} tokens chooses two experts.
          The dashed line marks an even load.`)),
    );
    return `At step ${step}, with ${step < data.cureFrom ? "no balancing" : setting}, the busiest expert has ` +
      `${run.busiest[step].toFixed(2)} times the mean load. Experts with no token: ${run.dead[step]}.`;
  }
  return { parts: [controls, view], draw };
});
