// DOM construction. Strings always become text nodes, so markup in user input is never parsed.

const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...flattenChildren(children));
  return element;
}

export const createElement = (tag, attributes, ...children) =>
  populateElement(document.createElement(tag), attributes, children);
export const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
export const getElement = (id) => document.getElementById(id);

// Nodes with different identities are never reused, so a focused control cannot change its target.
const getIdentity = (node) => node.nodeName + JSON.stringify({ ...node.dataset });

function patchChildren(parent, nodes) {
  nodes.forEach((node, index) => {
    const current = parent.childNodes[index];
    if (!current) parent.append(node);
    else if (getIdentity(current) !== getIdentity(node)) current.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) {
      if (current.data !== node.data) current.data = node.data;
    } else if (!current.isEqualNode(node)) {
      for (const name of current.getAttributeNames()) if (!node.hasAttribute(name)) current.removeAttribute(name);
      for (const { name, value } of node.attributes) current.setAttribute(name, value);
      patchChildren(current, [...node.childNodes]);
    }
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

/** Update `parent` in place, which preserves the focus and the text selection across polls. */
export function renderChildren(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, [...createElement("div", null, children).childNodes]);
  if (focused && !focused.isConnected) {
    const isEquivalent = (element) => getIdentity(element) === getIdentity(focused) && element.href === focused.href;
    [...parent.querySelectorAll("a, button")].find(isEquivalent)?.focus({ preventScroll: true });
  }
}

export const createPlaceholder = (text) => createElement("p", { class: "empty" }, text);
export const createMutedText = (text) => createElement("p", { class: "muted" }, text);
export const createLinkButton = (label, href) => createElement("a", { class: "button", href }, label);

/** A heading that ends in ":" is repeated in each cell at phone width, where the header row is hidden. */
export function createTable(headings, rows, emptyText, getRowKey = () => null) {
  if (!rows.length) return createPlaceholder(emptyText);
  const createHeading = (heading) => createElement("th", { scope: "col" }, heading.replace(/:$/, ""));
  const createCell = (cell, index) =>
    createElement("td", { "data-label": headings[index].endsWith(":") && headings[index] }, cell);
  const createRow = (cells, index) => createElement("tr", { "data-key": getRowKey(index) }, cells.map(createCell));
  return createElement("table", null,
    createElement("thead", null, createElement("tr", null, headings.map(createHeading))),
    createElement("tbody", null, rows.map(createRow)));
}

/** Return the groups of a <dl>, without those whose value is empty. */
export const createFacts = (facts) =>
  Object.entries(facts).map(([term, value]) =>
    value && createElement("div", null, createElement("dt", null, term), createElement("dd", null, value)));

/** Return a bar filled to `fraction`, with a marker at `markerFraction`. */
export function createGauge(fraction, markerFraction) {
  const formatPercent = (value) => `${100 * Math.min(1, Math.max(0, value))}%`;
  return createElement("div", { class: "gauge", "aria-hidden": "true" },
    createElement("i", { style: `width: ${formatPercent(fraction)}` }),
    createElement("b", { style: `left: ${formatPercent(markerFraction)}` }));
}
