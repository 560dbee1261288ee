// What the interactive figures in figures/ share. Every number comes from docs/_ext/figures.py,
// and every control is a native one, so the keyboard and screen readers work as they do anywhere.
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

/** `build(data)` returns a figure's parts, and a function that draws the controls' state and describes it. */
function explorer(name, build) {
  for (const root of document.querySelectorAll(`.explorer[data-figure="${name}"]`)) {
    const { parts, draw } = build(JSON.parse(root.querySelector("script").textContent));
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
}
