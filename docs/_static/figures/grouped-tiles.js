// Steps through the programs of a grouped matmul. docs/_ext/tiles.py gives the numbers, and
// figures.js the controls.
"use strict";

explorer("grouped-tiles", (data) => {
  const [steps, width] = [data.sums.length, data.sums[0][0].length];
  const across = width / data.blockN;
  const controls = box(
    "controls",
    slider("program", "Program", 99, 4),
    slider("step", "Step of the k loop", steps - 1, 0),
    choice("height", "Rows in a tile", Object.keys(data.tiles), "4"),
  );
  const view = box("matrices");
  const span = (first, count) => (count === 1 ? `${first}` : `${first} to ${first + count - 1}`);
  const plural = (count, noun) => (count === 1 ? noun : `${noun}s`);

  /** A table of numbers. `cell` gives each one's text and attributes. */
  function matrix(name, title, labels, columns, cell) {
    const line = (label, row) =>
      make("tr", {}, label === null ? [] : make("th", { scope: "row" }, label),
        range(0, columns).map((column) => make("td", ...cell(row, column))));
    return box(name, box("title", title), make("table", {}, labels.map(line)));
  }

  function draw(inputs) {
    const [height, step] = [Number(inputs.height.value), Number(inputs.step.value)];
    const tiles = data.tiles[height];
    inputs.program.max = tiles.length * across - 1;
    const program = Number(inputs.program.value);
    const [line, n] = [Math.floor(program / across), program % across];
    const [expert, first, count] = tiles[line];
    const tokens = data.tokens.slice(first, first + count);
    showValue(inputs.program, `(${n}, ${line})`);
    showValue(inputs.step, `${step + 1} of ${steps}`);

    const style = tint(data.colors[expert]);
    const inTile = (column) => Math.floor(column / data.blockN) === n;
    const operand = (value, inBand, k) => {
      const loaded = Math.floor(k / data.blockK) === step;
      return [{ style, class: inBand && (loaded ? "filled loaded" : "band") }, value];
    };
    const output = (row, column) => {
      const owner = tiles.findIndex(([, start, rows]) => start <= row && row < start + rows);
      const number = owner * across + Math.floor(column / data.blockN);
      const kind = number === program ? "filled loaded" : "band";
      const edges = `${row === tiles[owner][1] ? " top" : ""}${column % data.blockN ? "" : " left"}`;
      const value = number > program ? "" : data.sums[number === program ? step : steps - 1][row][column];
      return [{ style: tint(data.colors[tiles[owner][0]]), class: kind + edges, "data-program": number }, value];
    };
    const table = matrix("lines", "The table of tiles", tiles.map((_, i) => i), 3, (i, field) =>
      [{ style: tint(data.colors[tiles[i][0]]), class: i === line ? "filled loaded" : "band" }, tiles[i][field]]);
    table.lastChild.prepend(make("tr", {}, ["", "expert", "first", "count"].map((text) => make("th", {}, text))));
    view.replaceChildren(
      matrix("x", "x", data.words, data.x[0].length, (t, k) => operand(data.x[t][k], tokens.includes(t), k)),
      matrix("w", `w[${expert}].T`, data.x[0].map(() => null), width,
        (k, column) => operand(data.weights[expert][k][column], inTile(column), k)),
      matrix("out", "out", data.tokens.map((token, row) => `${data.words[token]} ${row}`), width, output),
      table,
    );
    const real = data.tokens.length / (tiles.length * height);
    return `Program (${n}, ${line}) has expert ${expert}, ${plural(count, "row")} ${span(first, count)} ` +
      `and columns ${span(n * data.blockN, data.blockN)}. It gathers ` +
      `${tokens.map((token) => `“${data.words[token]}”`).join(", ")}, and ` +
      `${step === steps - 1 ? "stores" : "so far holds"} the sum over k = ${span(0, (step + 1) * data.blockK)}. ` +
      `In all ${tiles.length * across} programs, ${Math.round(100 * (1 - real))}% of the lanes are masked.`;
  }

  view.addEventListener("click", ({ target }) => {
    if (!target.dataset.program) return;
    const input = controls.querySelector("[name=program]");
    input.value = target.dataset.program;
    input.dispatchEvent(new Event("input", { bubbles: true }));
  });
  return { parts: [controls, view], draw };
});
