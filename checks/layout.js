// What test_site.py measures on a page at each width. Every check returns the faults that it finds.
// None of them asks fit.js what it did: they measure what is on the screen.
({
  async run(names) {
    this.article = document.querySelector("article, .bd-search-container");
    this.all("details").forEach((folded) => (folded.open = true));
    this.all(".sd-tab-content").forEach((tab) => (tab.style.display = "block"));
    await this.settle();
    const found = {};
    for (const name of names) found[name] = await this[name]();
    return found;
  },

  /** Until the sidebar has slid into place, and fit.js has answered. */
  async settle() {
    await new Promise(requestAnimationFrame);
    document.getAnimations().forEach((animation) => animation.finish());
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
  },

  all(selector) {
    return [...this.article.querySelectorAll(selector)].filter((node) => node.checkVisibility());
  },

  texts(root) {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    const found = [];
    while (walker.nextNode()) found.push(walker.currentNode);
    return found.filter((text) => text.data.trim() && text.parentElement.checkVisibility()
      && !text.parentElement.closest("style, title, desc, mjx-assistive-mml"));
  },

  show: (node) => node.outerHTML.slice(0, 160),
  fontSize: (node) => parseFloat(getComputedStyle(node).fontSize),

  /** What cannot be seen without scrolling the page; a block may scroll by itself. */
  too_wide() {
    const width = document.documentElement.clientWidth;
    const inOwnBox = (node) => (node = node.parentElement) !== this.article
      && (getComputedStyle(node).overflowX !== "visible" || inOwnBox(node));
    const wide = [...this.article.querySelectorAll("*")]
      .filter((node) => node.getBoundingClientRect().right > width + 1 && !inOwnBox(node))
      .map(this.show);
    for (let node = this.article; node; node = node.parentElement) {
      if (node.scrollWidth > width + 1) wide.push([node.tagName, node.scrollWidth]);
    }
    return wide;
  },

  /** Under 9 px, and either no offer to enlarge it or still under 9 px after a tap. */
  async small_lettering() {
    const smallest = (picture) => {
      // A plot's letters are pixels, so take the smallest that test_site.py lets a chapter ask for.
      if (picture.tagName === "IMG") return ((6.5 * 130) / 72) * (picture.width / picture.naturalWidth);
      return Math.min(...this.texts(picture).map(({ parentElement: node }) => {
        const matrix = node.closest("text, foreignObject")?.getScreenCTM() ?? { a: 1, b: 0 };
        return this.fontSize(node) * Math.hypot(matrix.a, matrix.b);
      }));
    };
    const found = [];
    for (const picture of this.all("img, svg:not(.math *), .explorer, .cover")) {
      if (!(smallest(picture) < 9)) continue;
      const offer = picture.closest(".picture")?.nextElementSibling;
      const offered = offer?.checkVisibility() && /Enlarge/.test(offer.innerText);
      const tap = () => offered && picture.dispatchEvent(new MouseEvent("click", { bubbles: true }));
      tap();
      if (smallest(picture) < 9) found.push([smallest(picture), this.show(picture)]);
      tap();
    }
    await this.settle();
    return found;
  },

  /** Wider than its box, or shrunk until its subscripts are under 9 px. */
  cut_equations() {
    return this.all(".math mjx-container > svg").filter((svg) => {
      const [drawn, room] = [svg, svg.closest(".math")].map((node) => node.getBoundingClientRect());
      const subscript = svg.getScreenCTM().a * 1000 * Math.SQRT1_2; // MathJax has 1000 units to the em
      return drawn.left < room.left - 1 || drawn.right > room.right + 1 || (svg.closest("div.math") && subscript < 9);
    }).map((svg) => svg.closest(".math").textContent.trim());
  },

  broken_words() {
    const range = document.createRange();
    const isSplit = (text, start, end) => {
      range.setStart(text, start);
      range.setEnd(text, end);
      return new Set([...range.getClientRects()].filter((box) => box.width).map((box) => box.top)).size > 1;
    };
    return this.texts(this.article)
      .filter((text) => isSplit(text, 0, text.length))
      .flatMap((text) => [...text.data.matchAll(/\w{2,}/g)]
        .filter((word) => isSplit(text, word.index, word.index + word[0].length))
        .map((word) => word[0]));
  },

  /** A box with more to one side, that cannot scroll or does not say that it can. */
  hidden_content() {
    return this.all("*:not(svg *, .math, .math *, input, select)").filter((node) => {
      if (node.clientWidth <= 1 || node.scrollWidth <= node.clientWidth + 1) return false;
      const overflow = getComputedStyle(node).overflowX;
      const saysSo = /auto|scroll/.test(overflow) && /scroll/.test(getComputedStyle(node, "::before").content);
      return overflow !== "visible" && !saysSo;
    }).map(this.show);
  },

  /** Its text runs into the next column. */
  spilled_cells() {
    return this.all("td").filter((cell) => cell.scrollWidth > cell.clientWidth + 1).map(this.show);
  },

  /** Scrolled to its end, a table hides its first column, or shows little else. */
  lost_row_names() {
    return this.all("table").filter((table) => {
      let box = table;
      while (box !== this.article && box.scrollWidth <= box.clientWidth + 1) box = box.parentElement;
      if (box === this.article) return false;
      box.scrollTo({ left: 1e6, behavior: "instant" });
      const [name, room] = [table.querySelector("tbody tr > *"), box].map((node) => node.getBoundingClientRect());
      box.scrollTo({ left: 0, behavior: "instant" });
      return name.left < room.left - 1 || name.width > 0.7 * room.width;
    }).map(this.show);
  },

  small_code() {
    return this.all(".highlight pre").filter((code) => this.fontSize(code) < 13).map(this.show);
  },

  large_headings() {
    const title = this.fontSize(this.all("h1")[0]);
    return this.all("h2, h3, h4, h5, h6").filter((heading) => this.fontSize(heading) >= title).map(this.show);
  },

  /** With the page and the sidebar scrolled to their ends. */
  async search_out_of_view() {
    const boxes = [window, document.querySelector(".bd-sidebar-primary")];
    boxes.forEach((box) => box.scrollTo({ top: 1e6, behavior: "instant" }));
    await this.settle();
    const inView = [...document.querySelectorAll(".search-button__button")].some((button) => {
      const { x, y, width, height } = button.getBoundingClientRect();
      return button.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    });
    return inView ? [] : ["no search button can be pressed"];
  },
})
