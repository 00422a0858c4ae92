// The view of bayes_transfer.labelling.widget.Session. Users' text only ever goes into text nodes.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

const percent = (fraction) => `${Math.round(100 * fraction)}%`;
const count = (number) => number.toLocaleString("en");

class Labeller {
  constructor(model, parent) {
    this.model = model;
    this.name = Math.random().toString(36).slice(2); // one model may have several views
    this.sent = 0;
    this.pending = new Map(); // the messages that the kernel has not answered yet
    this.view = null;
    this.images = [];
    this.cursor = -1;
    this.selected = new Set();
    this.drafts = new Map(); // tags that are ticked but not saved yet
    this.zoom = null;
    this.error = "";
    this.build(parent);
  }

  build(parent) {
    const part = (name) => element("div", { className: `bt-${name}` });
    const names = ["status", "classes", "actions", "message", "zoom", "grid"];
    this.parts = Object.fromEntries(names.map((name) => [name, part(name)]));
    this.parts.message.role = "alert";
    this.parts.status.textContent = "Waiting for the kernel. If it was restarted, run this cell again.";
    this.input = element("input", { placeholder: "New class", ariaLabel: "Name of the class" });
    this.submit = element("button", { type: "submit" }, "Add");
    this.form = element("form", { onsubmit: (event) => this.saveName(event) }, this.input, this.submit);
    const { status, classes, actions, message, zoom, grid } = this.parts;
    const bar = element("div", { className: "bt-bar" }, actions, this.form);
    this.root = element("div", { className: "bt-labeller mathjax_ignore tex2jax_ignore", tabIndex: 0 });
    this.root.dataset.lmSuppressShortcuts = "true"; // or JupyterLab would take the digits
    this.root.append(status, classes, bar, message, zoom, grid);
    this.root.onkeydown = (event) => this.press(event);
    parent.append(this.root);
  }

  send(action, content = {}) {
    const id = `${this.name}-${this.sent++}`;
    this.pending.set(id, { action, time: Date.now(), ...content });
    if (action !== "refresh") this.error = "";
    this.model.send({ id, action, page: this.view?.page ?? 0, ...content });
  }

  receive({ id, view, images, zoom, error }) {
    const asked = this.pending.get(id);
    this.pending.delete(id);
    const turned = view.page !== this.view?.page;
    if (turned && !images) return this.send("refresh"); // the reply was for another view
    const before = this.view;
    this.view = view;
    if (turned) {
      this.images = images;
      this.selected.clear();
      this.drafts.clear();
    }
    if (error && asked) this.error = error;
    if (zoom && this.zoom?.row === zoom[0]) this.zoom.image = zoom[1];
    if (turned || this.cursor < 0 || asked?.action === "undo") this.cursor = this.nextToDo(-1);
    if (turned || JSON.stringify(view) !== JSON.stringify(before) || asked?.action !== "refresh") this.draw();
  }

  // Called twice a second. It follows the progress, and notices a kernel that does not answer.
  tick() {
    if (this.view?.working && !this.pending.size) this.send("refresh");
    if (this.view) this.drawMessage();
  }

  unsaved() {
    return [...this.pending.values()].flatMap((sent) => sent.rows ?? []);
  }

  nextToDo(after) {
    const tiles = this.view.tiles;
    const unsaved = this.unsaved();
    const order = tiles.map((_, i) => (after + 1 + i) % tiles.length);
    return order.find((i) => !tiles[i].done && !tiles[i].damaged && !unsaved.includes(tiles[i].row)) ?? -1;
  }

  targets() {
    const places = this.selected.size ? [...this.selected] : [this.cursor];
    return places.map((i) => this.view.tiles[i]).filter((tile) => tile && (this.view.reviewing || !tile.damaged));
  }

  // The cursor moves on at once, so that fast typing never labels one image twice.
  change(action, tiles, content = {}) {
    if (!tiles.length) return;
    this.send(action, { rows: tiles.map((tile) => tile.row), ...content });
    this.selected.clear();
    this.cursor = this.nextToDo(this.cursor);
    this.draw();
  }

  offered(tile) {
    if (!this.view.tags) return tile.guess;
    return this.drafts.get(tile.row) ?? tile.label ?? tile.guess ?? [];
  }

  choose(name) {
    const tiles = this.targets();
    if (!this.view.tags) return this.change("assign", tiles, { labels: tiles.map((t) => [t.row, [name]]) });
    const ticked = tiles.every((tile) => this.offered(tile).includes(name));
    for (const tile of tiles) {
      const others = this.offered(tile).filter((tag) => tag !== name);
      this.drafts.set(tile.row, ticked ? others : [...others, name]);
    }
    this.draw();
  }

  accept() {
    const tiles = this.targets().filter((tile) => this.offered(tile));
    const labels = tiles.map((tile) => [tile.row, this.offered(tile)]);
    tiles.forEach((tile) => this.drafts.delete(tile.row));
    this.change("assign", tiles, { labels });
  }

  move(place, extend = false) {
    if (!this.view.tiles[place]) return;
    if (extend) this.selected.add(Math.max(this.cursor, 0)).add(place);
    else this.selected.clear();
    this.cursor = place;
    this.draw();
  }

  toggle(place) {
    if (place >= 0 && !this.selected.delete(place)) this.selected.add(place);
    this.draw();
  }

  selectRest() {
    const rest = this.view.tiles.flatMap((tile, i) => (tile.done || tile.damaged ? [] : [i]));
    this.selected = new Set(this.selected.size ? [] : rest);
    this.draw();
  }

  commands() {
    const { tags, reviewing } = this.view;
    return [
      [tags ? "Save tags" : "Accept guess", "Enter", () => this.accept()],
      [reviewing ? "Keep" : "Skip", "S", () => this.change("skip", this.targets())],
      ["Remove", "Delete", () => this.change("remove", this.targets())],
      ["Undo", "U", () => this.send("undo")],
      ["Zoom", "Z", () => this.toggleZoom()],
      ["Select the rest", "A", () => this.selectRest()],
    ];
  }

  toggleZoom() {
    this.zoom = this.zoom ? null : {};
    this.draw();
  }

  press(event) {
    event.stopPropagation();
    if (event.target === this.input) return event.key === "Escape" ? this.editName(null) : undefined;
    const onButton = event.target.tagName === "BUTTON" && ["Enter", " "].includes(event.key);
    const action = this.view && !onButton && this.actionOf(event);
    if (!action) return;
    event.preventDefault();
    if (!event.repeat || event.key.startsWith("Arrow")) action(); // a held key must not label unseen images
  }

  actionOf({ key, code, shiftKey, ctrlKey, metaKey, altKey }) {
    if (ctrlKey || metaKey || altKey) return key === "z" && (() => this.send("undo"));
    const columns = getComputedStyle(this.parts.grid).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
    if (step) return () => this.move(this.cursor + step, shiftKey);
    const digit = /^(?:Digit|Numpad)(\d)$/.exec(code); // by place, since some layouts shift the digits
    const entry = digit && this.view.classes[(Number(digit[1]) + 9) % 10];
    if (entry) return () => this.choose(entry[0]);
    if (key === " ") return () => this.toggle(this.cursor);
    if (key === "Escape" && this.zoom) return () => this.toggleZoom();
    const pressed = key === "Backspace" ? "delete" : key.toLowerCase();
    return this.commands().find(([, shortcut]) => shortcut.toLowerCase() === pressed)?.[2];
  }

  editName(old) {
    this.renaming = old;
    this.input.value = old ?? "";
    this.submit.textContent = old ? "Rename" : "Add";
    (old ? this.input : this.root).focus();
  }

  saveName(event) {
    event.preventDefault();
    this.send(this.renaming ? "rename" : "add", { old: this.renaming, name: this.input.value });
    this.drafts.clear();
    this.editName(null);
  }

  button(action, properties, ...children) {
    const onclick = () => {
      this.root.focus({ preventScroll: true }); // the button is about to be drawn anew
      action();
    };
    return element("button", { type: "button", onclick, ...properties }, ...children);
  }

  // Replacing a part under the mouse would swallow a click, so one that is the same is kept.
  fill(name, ...children) {
    const drawn = element("div", {}, ...children);
    if (drawn.innerHTML !== this.parts[name].innerHTML) this.parts[name].replaceChildren(...drawn.childNodes);
  }

  draw() {
    this.input.placeholder = this.view.tags ? "New tag" : "New class";
    this.drawStatus();
    this.drawClasses();
    this.fill("actions", ...this.commands().map(([title, key, action]) => {
      const disabled = title === "Undo" && !this.view.undoable;
      return this.button(action, { disabled }, title, element("kbd", {}, key));
    }));
    this.drawMessage();
    this.drawZoom();
    const tiles = this.view.tiles.map((tile, place) => this.drawTile(tile, place));
    this.fill("grid", ...tiles, !tiles.length && element("p", {}, "No image is left."));
  }

  drawStatus() {
    const { done, total, file, reviewing, damaged, estimate, tags, working, ready } = this.view;
    const lines = [`${count(done)} of ${count(total)} ${reviewing ? "reviewed" : "labelled"}, saved to ${file}.`];
    if (damaged) lines.push(`${count(damaged)} cannot be read.`);
    if (estimate) {
      const range = `${percent(estimate.low)} to ${percent(estimate.high)}`;
      const what = tags ? "guessed tags" : "guesses";
      lines.push(`About ${percent(estimate.error)} of ${what} are wrong (${range}), by ${estimate.images} random checks.`);
    }
    const bar = element("progress", { max: total, value: ready });
    this.fill("status", element("span", {}, lines.join(" ")), working && element("label", {}, bar, ` Features of ${count(ready)} images`));
  }

  drawClasses() {
    this.fill("classes", ...this.view.classes.map(([name, number], i) => {
      const key = i < 10 && element("kbd", {}, String((i + 1) % 10));
      const choose = this.button(() => this.choose(name), {}, key, element("span", {}, name), element("small", {}, count(number)));
      const rename = this.button(() => this.editName(name), { title: "Rename", ariaLabel: `Rename ${name}` }, "✎");
      return element("span", { className: "bt-class" }, choose, rename);
    }));
  }

  drawMessage() {
    const late = [...this.pending.values()].some((sent) => sent.rows && Date.now() - sent.time > 3000);
    const waiting = late && "The last changes are not saved yet. The kernel is busy, or was restarted: if so, run this cell again.";
    const failure = this.view.failure && `There are no guesses, but labels are still saved. ${this.view.failure}`;
    this.fill("message", this.error || waiting || failure);
  }

  drawZoom() {
    const tile = this.zoom && this.view.tiles[this.cursor];
    if (tile && this.zoom.row !== tile.row) {
      this.zoom = { row: tile.row, image: this.images[this.cursor] };
      this.send("zoom", { row: tile.row });
    }
    const image = tile && this.zoom.image;
    this.fill("zoom", image && element("img", { src: image, alt: tile.name, onclick: () => this.toggleZoom() }));
  }

  caption(tile) {
    const text = (names) => names.join(", ") || "no tag";
    if (this.unsaved().includes(tile.row)) return ["saving…"];
    if (tile.damaged) return ["cannot be read"];
    if (this.drafts.has(tile.row)) return [`${text(this.drafts.get(tile.row))} (not saved)`];
    if (tile.done) return [tile.label ? `✓ ${text(tile.label)}` : this.view.reviewing ? "removed" : "skipped"];
    const guess = tile.guess ? `${text(tile.guess)}?` : tile.check ? "random check" : "no guess yet";
    return [tile.label && element("b", {}, `${text(tile.label)} → `), element("i", {}, guess)];
  }

  drawTile(tile, place) {
    const states = { cursor: place === this.cursor, selected: this.selected.has(place), done: tile.done, damaged: tile.damaged };
    const className = ["tile", ...Object.keys(states).filter((state) => states[state])].map((name) => `bt-${name}`).join(" ");
    const picture = tile.damaged ? element("div", {}, "⚠") : element("img", { src: this.images[place], alt: "", draggable: false });
    picture.onclick = (event) => {
      if (event.detail === 2) this.toggleZoom();
      else if (event.ctrlKey || event.metaKey) this.toggle(place);
      else this.move(place, event.shiftKey);
    };
    const tick = this.button(() => this.toggle(place), { ariaLabel: `Select ${tile.name}`, tabIndex: -1 }, states.selected ? "✓" : "");
    const name = element("small", {}, tile.name.split("/").pop());
    return element("figure", { className, title: tile.name }, picture, tick, element("figcaption", {}, ...this.caption(tile)), name);
  }
}

export default {
  render({ model, el }) {
    const labeller = new Labeller(model, el);
    const receive = (message) => labeller.receive(message);
    model.on("msg:custom", receive);
    labeller.send("refresh");
    const timer = setInterval(() => labeller.tick(), 500);
    return () => {
      clearInterval(timer);
      model.off("msg:custom", receive);
    };
  },
};
