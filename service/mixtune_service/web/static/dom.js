// Builds the page's elements. Strings only ever become text nodes, so nothing that a user wrote can become markup.

// Every page imports this, and its modules all run in one go: no event comes between here and its handlers.
document.body.classList.remove("loading");

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** `kind` is a tag with classes, as in "p.note.error". An object before the children holds attributes and handlers. */
export function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.replace(/^on/, ""), value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

/** Leaves content that is already right alone, so that a refresh takes away neither focus nor selection. */
export function fill(node, ...children) {
  const fresh = el("div", ...children).childNodes;
  const old = node.childNodes;
  if (fresh.length !== old.length) return node.replaceChildren(...fresh);
  [...fresh].forEach((child, index) => child.isEqualNode(old[index]) || old[index].replaceWith(child));
}

/** Shows a message, or hides the element when there is none. */
export function say(node, message) {
  fill(node, message || null);
  node.hidden = !message;
}

export function tile(label, value, ...details) {
  return el("div.card.tile", el("span.hint", label), el("strong", value), el("div.hint", details));
}

/** `headings` are strings or cells. */
export function table(headings, rows) {
  const head = headings.map((heading) => (heading instanceof Node ? heading : el("th", heading)));
  return el("table", el("thead", el("tr", head)), el("tbody", rows.map((cells) => el("tr", cells))));
}

/** Each item is `{level, place, message}`. */
export function remarks(items) {
  const names = { info: "Note", warning: "Warning", error: "Error" };
  const row = ({ level, place, message }) =>
    el("li", el(`span.badge.${level}`, names[level]), el("div", el("p", message), el("p.hint", place)));
  return el("ul.remarks", items.map(row));
}

export function save(blob, filename) {
  const url = URL.createObjectURL(blob);
  el("a", { href: url, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
