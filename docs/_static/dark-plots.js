// Shows the version of each plot that suits the theme. docs/_ext/dark_plots.py makes the dark ones.
"use strict";

(() => {
  const root = document.documentElement;
  function swap() {
    const ending = root.dataset.theme === "dark" ? ".dark.png" : ".png";
    for (const plot of document.querySelectorAll("img.plot")) {
      const source = plot.src.replace(/(\.dark)?\.png$/, ending);
      if (source !== plot.src) plot.src = source;
    }
  }
  swap();
  new MutationObserver(swap).observe(root, { attributeFilter: ["data-theme"] });
})();
