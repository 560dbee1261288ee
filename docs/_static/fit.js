// Fits a page to a narrow screen, where CSS alone cannot. guide.css styles what this adds.
"use strict";

(() => {
  const article = document.querySelector("article.bd-article");
  if (!article) return;
  const LEGIBLE = 9; // px
  const ENLARGED = 11;
  const PLOT_LETTERING = (6.5 * 130) / 72; // the smallest: 6.5 pt, at the plots' 130 dpi

  // This runs before Mermaid does. A phone has room below, and none to the right.
  if (matchMedia("(max-width: 576px)").matches) {
    for (const diagram of article.querySelectorAll("pre.mermaid")) {
      diagram.textContent = diagram.textContent.replace(/^(\s*flowchart) LR/, "$1 TB");
    }
  }

  // On a phone, Contents is a dialog, which would go on covering the section that was tapped.
  const contents = document.getElementById("pst-secondary-sidebar-modal");
  contents?.addEventListener("click", (event) => event.target.closest("a") && contents.close());

  // A long path or call may break after its punctuation.
  for (const name of article.querySelectorAll("span.pre, em, a, .caption-text")) {
    if (name.children.length || !/\S{24}/.test(name.textContent)) continue;
    const pieces = name.textContent.split(/(?<=[./(=,])(?=\D)(?!py$)/);
    name.replaceChildren(...pieces.flatMap((piece) => [document.createElement("wbr"), piece]).slice(1));
  }

  // An argument is a block, after which a line may break. So its comma or bracket goes inside.
  for (const argument of article.querySelectorAll(".sig-param")) {
    const next = argument.nextSibling;
    if (next?.data?.startsWith(", ")) next.splitText(1);
    if (/^[,)]$/.test(next?.textContent)) argument.append(next);
  }

  // A short piece of code, such as a shape, does not break at its spaces.
  for (const code of article.querySelectorAll("code.literal")) {
    code.classList.toggle("whole", code.textContent.length <= 16);
  }

  // An output wraps, unless it has columns to keep in line.
  for (const output of article.querySelectorAll(".cell_output pre")) {
    output.classList.toggle("wraps", !/\S {2}/.test(output.textContent));
  }

  // Long sentences do not fit side by side, so a phone shows each row as a block.
  for (const table of article.querySelectorAll("table.table")) {
    const heads = [...table.querySelectorAll("thead th")].map((head) => head.textContent.trim());
    const cells = [...table.querySelectorAll("td")];
    const room = heads.length < 3 ? 150 : 45; // letters in a cell
    if (cells.every((cell) => cell.textContent.length < room)) continue;
    table.classList.add("sentences");
    for (const cell of cells) {
      if (heads[cell.cellIndex]) cell.dataset.head = `${heads[cell.cellIndex]}:`;
    }
  }

  /** The size on the screen of a picture's smallest text. */
  function lettering(picture) {
    if (picture.tagName === "IMG") return (PLOT_LETTERING * picture.width) / picture.naturalWidth;
    const texts = [...picture.querySelectorAll("text, foreignObject span")];
    const sizes = texts.map((text) => parseFloat(getComputedStyle(text).fontSize));
    return Math.min(...sizes) * picture.getScreenCTM().a;
  }

  /** Wraps a picture, and returns a function that offers to enlarge it if it is too small. */
  function frame(content) {
    const box = Object.assign(document.createElement("div"), { className: "picture" });
    const button = Object.assign(document.createElement("button"), { className: "enlarge", hidden: true });
    const isLarge = () => button.ariaExpanded === "true";
    const show = (large) => {
      button.ariaExpanded = large;
      button.textContent = large ? "Shrink" : "Enlarge";
    };
    show(false);
    box.onclick = button.onclick = () => button.hidden || show(!isLarge());
    content.replaceWith(box, button);
    box.append(content);
    return () => {
      const picture = box.querySelector("img, svg");
      if (!picture?.checkVisibility() || isLarge()) return;
      const size = lettering(picture);
      button.hidden = !(size < LEGIBLE);
      box.style.setProperty("--large", `${(picture.getBoundingClientRect().width * ENLARGED) / size}px`);
    };
  }

  const overflow = (box) => box.scrollWidth - box.clientWidth;
  const scrolls = (box) => overflow(box) > 1 && /auto|scroll/.test(getComputedStyle(box).overflowX);
  const fade = (box) => box.classList.toggle("more", box.scrollLeft < overflow(box) - 1);

  const pictures = [...article.querySelectorAll("img, svg, pre.mermaid")]
    .filter((each) => !each.parentElement.closest("a, summary, button, svg, .math, .explorer, .cover"));
  const frames = pictures.map(frame);

  function fit() {
    frames.forEach((offer) => offer());
    // The notice changes what a box measures, so take it off first.
    const boxes = [...article.querySelectorAll("div, pre, table, dt, figure")];
    boxes.forEach((box) => box.classList.remove("scrolls"));
    const scrolling = boxes.filter(scrolls);
    scrolling.forEach((box) => box.classList.add("scrolls"));
    scrolling.forEach(fade);
  }

  // The article changes size when maths, a diagram or an image arrives, and when a fold opens.
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(article);
  for (const event of ["load", "change"]) article.addEventListener(event, () => requestAnimationFrame(fit), true);
  article.addEventListener("scroll", (event) => fade(event.target), true);
})();
